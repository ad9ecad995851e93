"""Puts a Decoder together from the settings: the model, its drafters and their shares of the memory budget."""

import logging
from dataclasses import dataclass

from mlxrunner import ranks
from mlxrunner.cache.prefix import PrefixCache
from mlxrunner.decoder import Decoder
from mlxrunner.drafting.block import BlockDrafter
from mlxrunner.drafting.drafter import Drafter
from mlxrunner.drafting.small_model import SmallModelDrafter
from mlxrunner.drafting.speculator import Speculator
from mlxrunner.drafting.suffix import SuffixDrafter
from mlxrunner.media import Embedder, MediaReader
from mlxrunner.memory import free_memory
from mlxrunner.metrics import Metrics
from mlxrunner.models.checkpoint import Checkpoint, LoadError
from mlxrunner.models.dflash import is_dflash
from mlxrunner.models.load import LoadOptions, context_length, load_model, load_network, load_shard, stepper
from mlxrunner.models.sources import find_checkpoint
from mlxrunner.models.step import Model
from mlxrunner.models.vocabulary import load_tokenizer
from mlxrunner.settings import Settings
from mlxrunner.tokenizer.text import Tokenizer

log = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY = 0.5  # other runners and programs share the machine


@dataclass(frozen=True)
class Drafts:
    small: Checkpoint | None = None
    dflash: Checkpoint | None = None


def find_drafts(checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings, *, download: bool) -> Drafts:
    if settings.no_drafting:
        return Drafts()
    if settings.draft is None:
        if checkpoint.draft and not is_dflash(checkpoint.draft):
            log.info("skipping %s, which is not a DFlash draft", checkpoint.draft.name)
            return Drafts()
        return Drafts(dflash=checkpoint.draft)
    draft = find_checkpoint(settings.draft, download=download)
    if is_dflash(draft):
        return Drafts(dflash=draft)
    if not tokenizer.agrees_with(load_tokenizer(draft)):
        raise LoadError(
            f"the draft {draft.name} has another tokenizer than {checkpoint.name}; use one of the same family"
        )
    return Drafts(small=draft)


def load_options(settings: Settings) -> LoadOptions:
    return LoadOptions(settings.quantize, settings.kv_bits, settings.prefill_chunk, settings.threads)


def cache_budget(settings: Settings, weights: int) -> int:
    limit = int(free_memory() * _SHARE_OF_FREE_MEMORY) if settings.memory is None else settings.memory - weights
    if limit <= 0:
        raise LoadError(f"--memory leaves no room for caches: the weights alone take {weights / 2**20:.0f}M; raise it")
    return limit


def _typical_bytes(model: Model) -> int:
    """A draft model caches the same tokens as its target, so they split the budget by what a sequence takes."""
    return model.layout.token_bytes * 4096 + model.layout.state_bytes(4096, 0)


def assemble(
    checkpoint: Checkpoint, drafts: Drafts, media: MediaReader, settings: Settings, metrics: Metrics
) -> Decoder:
    options, group = load_options(settings), ranks.launched_group()
    if group and drafts.dflash:
        raise LoadError("a DFlash draft cannot be used across ranks; add --no-drafting")
    network = load_shard(checkpoint, options, group) if group else load_network(checkpoint, options, drafts.dflash)
    model = ranks.Leader(network, options.step_tokens) if group else stepper(network, options)
    small = load_model(drafts.small, options) if drafts.small else None
    weights = model.nbytes + (small.nbytes if small else 0)
    limit = cache_budget(settings, weights)

    small_limit = limit * _typical_bytes(small) // (_typical_bytes(small) + _typical_bytes(model)) if small else 0
    prefix = PrefixCache(model.layout, (ranks.smallest if group else int)(limit - small_limit), model.step_tokens)
    if isinstance(model, ranks.Leader):
        model.mirror(prefix)
    drafters: list[Drafter] = [] if settings.no_drafting else [SuffixDrafter()]
    if small and drafts.small:
        own = PrefixCache(small.layout, small_limit, small.step_tokens)
        drafters.append(SmallModelDrafter(small, own, model.vocab_size, context_length(drafts.small)))
    if model.side:
        drafters.append(BlockDrafter(network.module, model.side, prefix))
    log.info(
        "loaded %s: %s, %.0f MiB, and up to %.0f MiB of cache",
        checkpoint.name,
        model.description,
        weights / 2**20,
        limit / 2**20,
    )
    speculator = Speculator(drafters, rewinds=model.layout.rewinds)
    return Decoder(model, prefix, settings.parallel, speculator, Embedder(media, settings.threads), metrics)
