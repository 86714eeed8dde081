"""Builds the engine's loop around a loaded model: sizes the pool of pages, and sets up speculation."""

from fusedops.engine.loop import Loop
from fusedops.engine.pages import PagePool
from fusedops.engine.scheduler import Scheduler
from fusedops.engine.speculation import Draft, Lookup, Proposer
from fusedops.engine.state_pool import StatePool
from fusedops.models.decoder import Decoder
from fusedops.models.devices import free_bytes, traits_of
from fusedops.models.layers import state
from fusedops.models.runtime.runner import Runner
from fusedops.sizes import ceil_div

# A CPU's memory is shared with other programs. An accelerator's must also hold a step's activations.
_CPU_SHARE, _ACCELERATOR_SHARE = 0.5, 0.75
_CPU_IDLE_TOKENS = 4096  # Of finished requests, kept for their prefixes even if fewer were ever in use.
_SPARE_SLOTS = 16  # Of recurrent states, beyond one for each running request: for snapshots and guesses.
_LEAST_STEP_LOGITS = 256  # Each row is as large as the vocabulary, so scoring takes no more at once.
MAX_BATCH = 2048  # Any model can take a step of this many tokens.


def _capacity(decoders: list[Decoder], max_batch: int, cache_tokens: int | None) -> state.Capacity:
    """Recurrent states get up to half of the memory, and the pages the rest."""
    main, page_size = decoders[0], traits_of(decoders[0].device).page_size
    budget = int(free_bytes(main.device) * (_CPU_SHARE if main.device.type == "cpu" else _ACCELERATOR_SHARE))
    slots = 0
    if slot_bytes := state.sequence_bytes(main.declarations()):
        slots = main.ranks.least(max(min(max_batch + _SPARE_SLOTS, budget // 2 // slot_bytes), 2), main.device)
    if cache_tokens is not None:
        return state.Capacity(ceil_div(cache_tokens, page_size), page_size, slots)
    page_bytes = max(page_size * sum(state.token_bytes(decoder.declarations()) for decoder in decoders), 1)
    pages = min((budget - slots * slot_bytes) // page_bytes, max_batch * ceil_div(main.context, page_size))
    return state.Capacity(main.ranks.least(max(pages, 1), main.device), page_size, slots)


def assemble(decoder: Decoder, max_batch: int, cache_tokens: int | None, speculate: Decoder | str | None) -> Loop:
    """`speculate` is a draft model, or `"lookup"`."""
    decoders = [decoder, speculate] if isinstance(speculate, Decoder) else [decoder]
    pages, page_size, slots = capacity = _capacity(decoders, max_batch, cache_tokens)
    capacities = capacity, capacity._replace(slots=traits_of(decoder.device).cheap_tokens)
    limits = {"max_rows": max_batch, "max_keys": pages * page_size}
    try:
        runners = [
            Runner(each, state.allocate(each.declarations(), own, each.device), own, **limits)
            for each, own in zip(decoders, capacities, strict=False)
        ]
    except MemoryError as error:
        raise ValueError(f"a cache of {pages * page_size} tokens does not fit in memory; lower cache_tokens") from error

    proposer: Proposer | None = None
    if speculate is not None:
        shared_vocab = min(each.vocab for each in decoders)
        proposer = Lookup() if speculate == "lookup" else Draft(runners[1], shared_vocab)
    idle_limit = _CPU_IDLE_TOKENS // page_size if decoder.device.type == "cpu" and cache_tokens is None else None
    step_tokens = max(decoder.chunk_tokens, min(2 * max_batch, MAX_BATCH))

    def make_scheduler() -> Scheduler:
        pool = PagePool(pages, page_size, idle_limit)
        states = StatePool(slots, _SPARE_SLOTS // 2 if decoder.device.type == "cpu" else None) if slots else None
        return Scheduler(pool, max_batch, step_tokens, max(max_batch, _LEAST_STEP_LOGITS), states)

    return Loop(runners[0], make_scheduler, proposer)
