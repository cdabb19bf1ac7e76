"""The compile-time record of each kernel that a variant launches."""

from ..core.slots import slots_for
from ..kernels.records import Spec
from ..plan.clusters import mailbox_bytes
from ..plan.problem import Tiling, Variant
from ..plan.tilings import has_strips, is_fp16x1, operand_count, operand_format, padded_hidden


def make_spec(variant: Variant, engine: str, tiling: Tiling, backward: bool, arch: int, inputs: int = 0) -> Spec:
    """`inputs` stays 0 for a kernel that never sees the input, so that a stack's layers share their binaries."""
    controls = (bool(variant.stored(field)) for field in ("decay", "scale", "restored", "mask"))
    return Spec(
        inputs=inputs,
        hidden=variant.hidden,
        padded_hidden=padded_hidden(engine, variant.hidden, tiling),
        operands=operand_count(variant, backward),
        directions=variant.directions,
        groups=variant.groups,
        reverse=variant.reverse,
        reset_after=variant.reset_after,
        norms=len(variant.stored("gain_ih", "gain_hh")),
        precision=variant.precision,
        operand_format="fp16x1"
        if is_fp16x1(engine, variant, tiling, backward)
        else operand_format(engine, variant, backward),
        backward=backward,
        padded=bool(variant.stored("lengths")) and not variant.stored("offsets"),
        decay_width=variant.decay_width,
        scale_width=variant.scale_width,
        slots=slots_for(variant.reset_after, *controls, variant.norm),
        arch=arch,
        engine=engine,
        mailbox_bytes=mailbox_bytes(variant, tiling, backward),
        strips=engine == "streamed" and has_strips(variant, tiling, arch),
        **tiling._asdict(),
    )
