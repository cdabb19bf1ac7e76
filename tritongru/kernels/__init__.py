"""The device code: Triton and Gluon kernels. `launch` holds the host code that starts them.

    persistent                the time loop of the `resident` and `sharded` engines, whose weights stay on chip
      resident, sharded       how each of the two hands a step's result to the next product
      cluster                 `sharded`'s way within a thread-block cluster
      fragments, scaling      their weights in tensor-core fragments, and fp32 as two fp16 terms
    streamed                  the `streamed` engine's time loop
      one_step                its kernels for a call of one step
      one_step_norm           the same with LayerNorm, forward
      strips                  how they take a large tile's gates a part at a time
      streamed_norm           what it keeps while LayerNorm's sums travel
    products                  the input projection and the weight gradients
      scaled_copies           their large fp32 operands as one fp16 term
    steps, cell               one step's loads, gate arithmetic and stores, for every engine
    norm                      LayerNorm, within a step and outside the time loop
    sequence, operands        addresses and masks; the formats of a product's operands
    records, dialect, ptx     the kernels' arguments; the inline assembly

Sizes are T steps, B rows, I inputs, H units, D directions and N positions (T * B, or the tokens of a packed batch).
A *step* counts iterations of the time loop, and *t* is the input's time, which a reverse pass walks downward.
An *operand* is what the recurrent weights multiply: the state in forward, the gates' gradients in backward.
Upper case marks a constexpr, and `S` is the kernel's `Spec`.
"""
