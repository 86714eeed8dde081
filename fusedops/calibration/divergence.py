"""How far a quantised model's next-token distributions lie from those of the checkpoint that it came from."""

from collections.abc import Sequence

import torch
from torch.nn.functional import kl_div

from fusedops.calibration.layerwise import Layerwise
from fusedops.models.loader.opening import Opened
from fusedops.models.model import Model


@torch.no_grad()
def kl_divergence(original: Opened, model: Model, samples: Sequence[Sequence[int]]) -> float:
    """In nats for each token."""
    from tqdm import trange

    architecture, runner = original.architecture, Layerwise(original, model.device, samples)
    embedding, head = architecture.load_embedding_and_head(runner.float_source())
    residuals = runner.embed(embedding)
    for index in trange(len(architecture.blocks), desc="measuring", leave=False):
        for layer in runner.layers_of(architecture.load_block(runner.float_source(), index)):
            residuals = list(map(layer, range(len(residuals)), residuals))
    states = architecture.load_final_norm(runner.float_source())(torch.cat(residuals))
    total = 0.0
    for sample, own_states in zip(samples, states.chunk(len(samples)), strict=True):
        (logits,) = model.extend([sample], model.new_cache(1, len(sample)), all_logits=True)
        total += float(kl_div(logits.log_softmax(1), head(own_states).log_softmax(1), reduction="sum", log_target=True))
    return total / len(states)
