"""Builds the engine's loop around a loaded model: sizes the pool of pages, and sets up speculation."""

from fusedops.engine.loop import Loop
from fusedops.engine.pages import PagePool
from fusedops.engine.scheduler import Scheduler
from fusedops.engine.speculation import Draft, Lookup, Proposer
from fusedops.engine.state_pool import StatePool
from fusedops.models.decoder import Decoder
from fusedops.models.devices import free_bytes, traits_of
from fusedops.models.layers import state
from fusedops.models.layers.page_groups import PageGroups
from fusedops.models.runtime.runner import Runner
from fusedops.sizes import ceil_div

# A CPU's memory is shared with other programs. An accelerator's must also hold a step's activations.
_CPU_SHARE, _ACCELERATOR_SHARE = 0.5, 0.75
_CPU_IDLE_TOKENS = 4096  # Of finished requests, kept for their prefixes even if fewer were ever in use.
_CPU_PASSED_TOKENS = 1024  # That sliding windows have passed, kept for a prompt that leaves another near its end.
_SPARE_SLOTS = 16  # Of recurrent states, beyond one for each running request: for snapshots and guesses.
_LEAST_STEP_LOGITS = 256  # Each row is as large as the vocabulary, so scoring takes no more at once.
MAX_BATCH = 2048  # Any model can take a step of this many tokens.


def _page_groups(decoders: list[Decoder]) -> list[PageGroups]:
    """A draft model falls behind while it rests, so all its layers keep every token, in the pages of a full group."""
    groups = decoders[0].page_groups()
    if len(decoders) > 1 and groups.windows[0] is not None:
        groups = PageGroups()
    return [groups, PageGroups(groups.windows)][: len(decoders)]


def _capacities(decoders: list[Decoder], max_batch: int, cache_tokens: int | None) -> list[state.Capacity]:
    """For the model and any draft. Recurrent states get up to half of the memory, and the pages the rest."""
    main, traits, groups = decoders[0], traits_of(decoders[0].device), _page_groups(decoders)
    budget = int(free_bytes(main.device) * (_CPU_SHARE if main.device.type == "cpu" else _ACCELERATOR_SHARE))
    slots, page_size, group_count = 0, traits.page_size, len(groups[0].windows)
    if slot_bytes := state.sequence_bytes(main.declarations()):
        slots = main.ranks.least(max(min(max_batch + _SPARE_SLOTS, budget // 2 // slot_bytes), 2), main.device)
    if cache_tokens is not None:
        pages = ceil_div(cache_tokens, page_size) * group_count
    else:
        token_bytes = sum(map(state.page_token_bytes, (decoder.declarations() for decoder in decoders), groups))
        fitting = (budget - slots * slot_bytes) // max(page_size * token_bytes, 1)
        usable = max_batch * ceil_div(main.context, page_size) * group_count
        pages = main.ranks.least(max(min(fitting, usable), group_count), main.device)
    return [state.Capacity(pages, page_size, *own) for own in zip((slots, traits.cheap_tokens), groups, strict=False)]


def assemble(decoder: Decoder, max_batch: int, cache_tokens: int | None, speculate: Decoder | str | None) -> Loop:
    """`speculate` is a draft model, or `"lookup"`."""
    decoders = [decoder, speculate] if isinstance(speculate, Decoder) else [decoder]
    capacities = _capacities(decoders, max_batch, cache_tokens)
    pages, page_size, slots, (windows, _) = capacities[0]
    idle_limit = passed_limit = None
    if decoder.device.type == "cpu" and cache_tokens is None:
        idle_limit = _CPU_IDLE_TOKENS // page_size * len(windows)
        passed_limit = _CPU_PASSED_TOKENS // page_size * (len(windows) - windows.count(None))
    least_tokens, step_logits = min(2 * max_batch, MAX_BATCH), max(max_batch, _LEAST_STEP_LOGITS)
    step_tokens = max(decoder.chunk_tokens, least_tokens)
    shared_step_tokens = max(traits_of(decoder.device).shared_step_tokens or step_tokens, least_tokens)

    def make_scheduler() -> Scheduler:
        pool = PagePool(pages, page_size, idle_limit, passed_limit)
        states = StatePool(slots, _SPARE_SLOTS // 2 if decoder.device.type == "cpu" else None) if slots else None
        return Scheduler(pool, max_batch, step_tokens, step_logits, states, windows, shared_step_tokens)

    limits = {"max_rows": max_batch, "max_keys": make_scheduler().tables.longest}
    runners = []
    try:
        for each, own in zip(decoders, capacities, strict=True):
            cache = state.allocate(each.declarations(), own, each.device, is_pool=True)
            runners.append(Runner(each, cache, own, records_prefill=True, **limits))
    except MemoryError as error:
        tokens = pages // len(windows) * page_size
        raise ValueError(f"a cache of {tokens} tokens does not fit in memory; lower cache_tokens") from error

    proposer: Proposer | None = None
    if speculate is not None:
        shared_vocab = min(each.vocab for each in decoders)
        proposer = Lookup() if speculate == "lookup" else Draft(runners[1], shared_vocab)
    return Loop(runners[0], make_scheduler, proposer)
