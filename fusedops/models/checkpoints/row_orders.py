"""Which rows of a stored projection a rank takes, and in what order, where they are not simply its share."""

from fusedops.models.config import Config
from fusedops.models.parallel import Ranks


def head_features(config: Config) -> list[range]:
    """The order of a head's features in q and k.

    The kernels rotate feature `i` with feature `i + D/2`. Where RoPE covers only some features, this puts their two
    halves at those places, and the other pairs get a frequency of zero. A dot product does not mind an order that q and
    k share.
    """
    dim, half = config.head_dim, len(config.rope_frequencies)
    if 2 * half == dim:
        return [range(dim)]
    return [range(half), range(2 * half, dim // 2 + half), range(half, 2 * half), range(dim // 2 + half, dim)]


def of_heads(heads: range, stride: int, features: list[range], offset: int = 0) -> list[range]:
    """Those features of each head, with adjacent ranges joined."""
    rows: list[range] = []
    for first, part in ((head * stride + offset, part) for head in heads for part in features):
        joins = bool(rows) and rows[-1].stop == first + part.start
        rows.append(range(rows.pop().start if joins else first + part.start, first + part.stop))
    return rows


def conv_channels(config: Config, ranks: Ranks) -> list[range]:
    """A rank's q, k and v, where all of q comes first, then k, and then v."""
    keys, values = config.delta.keys, config.delta.values
    return [ranks.part(keys), ranks.part(keys, offset=keys), ranks.part(values, offset=2 * keys)]


def delta_inputs(config: Config, ranks: Ranks) -> tuple[list[tuple[str, range]], list[tuple[str, range]]]:
    """The layers and rows of a rank's q, k, v and z, and then those of its b and a."""
    sizes = config.delta
    if not config.delta_by_key_head:
        wide = [
            *(("in_proj_qkv", rows) for rows in conv_channels(config, ranks)),
            ("in_proj_z", ranks.part(sizes.values)),
        ]
        return wide, [(name, ranks.part(sizes.heads)) for name in ("in_proj_b", "in_proj_a")]

    def by_key_head(name: str, widths: list[int]) -> list[tuple[str, range]]:
        own = ranks.part(sizes.key_heads)
        parts = (of_heads(own, sum(widths), [range(width)], sum(widths[:i])) for i, width in enumerate(widths))
        return [(name, rows) for part in parts for rows in part]

    group = sizes.heads // sizes.key_heads
    wide = by_key_head("in_proj_qkvz", [sizes.key_dim] * 2 + [group * sizes.value_dim] * 2)
    return wide, by_key_head("in_proj_ba", [group] * 2)
