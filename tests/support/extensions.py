"""An extension of an instruction set replaces only some inner tiles, so it runs only the tests that can reach them."""

from support.inputs import BF16

_INTEGER = {"int8", "low bits"}
# By the name of the instruction set. One that builds on another lists only the tiles that it adds.
TILES = {
    "avx_vnni": _INTEGER,
    "avx512_vnni": _INTEGER,
    "avx512_bf16": {"packed bf16", "plain bf16", "bf16 prefill", "bf16 decode"},
    "amx": {"packed bf16", "fp8 as bf16", "bf16 prefill", *_INTEGER},
    "neon_dot": _INTEGER,
    "neon_i8mm_bf16": {"packed bf16", "plain bf16", "bf16 prefill", "bf16 decode", *_INTEGER},
}


def tiles_for(case):
    """The tiles that may serve a case, going by its fields."""
    fields = case.fields()
    is_bf16 = fields.get("dtype") == BF16 and fields.get("x_dtype") is None
    if case.op in ("flash_varlen_attention", "flash_attention"):
        return {"bf16 prefill"} if is_bf16 else set()
    if case.op == "flash_decode_attention":
        return {"bf16 decode"} if is_bf16 and fields["heads"] >= 4 * fields["kv_heads"] else set()
    kind = fields.get("kind", "transposed").split()[0]
    if kind in ("packed", "plain", "transposed"):
        return {f"{kind} bf16"} if is_bf16 else set()
    return {"fp8": {"fp8 as bf16"} if is_bf16 else set(), "int8": {"int8"}}.get(kind, {"low bits"})


def is_worth_running(item):
    """A test without a case says with the mark `extensions` that it reaches such tiles."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    tiles = TILES.get((parameters.get("backend") or parameters.get("isa") or "").removeprefix("emulated "))
    if tiles is None or item.get_closest_marker("extensions"):
        return True
    return "case" in parameters and bool(tiles & tiles_for(parameters["case"]))
