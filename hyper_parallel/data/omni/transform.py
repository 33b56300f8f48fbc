"""The transform of `data=omni`, which turns a conversation with media into a sample."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hyper_parallel.data.constants import IGNORE_INDEX, TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, RecordError, check_number
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.omni.decoder import MediaDecoder
from hyper_parallel.data.omni.demo import demo_media, demo_processor
from hyper_parallel.data.omni.loading import processor_class
from hyper_parallel.data.omni.processor import Expansion, MediaProcessor
from hyper_parallel.data.omni.records import RecordReader
from hyper_parallel.data.omni.references import MediaLocator, MediaReference
from hyper_parallel.data.prepare.reading import READING_VERSION
from hyper_parallel.data.record_warnings import EARLIER_REASONING, UNRENDERED_ADVICE, chat_warnings, lost_data, note
from hyper_parallel.data.text.build_tokenizer import build_tokenizer, tokenizer_fingerprint
from hyper_parallel.data.text.chat_template import Rendering, build_chat_template
from hyper_parallel.data.text.conversation.turns import content_text
from hyper_parallel.data.text.encoder import Encoder, Span
from hyper_parallel.data.text.special_tokens import SpecialTokens
from hyper_parallel.data.transform import check_transform
from hyper_parallel.data.vocabulary import is_processor

# Raise it when a record would give other ids, labels or costs.
TRANSFORM_VERSION = 1
# The tokens that templates put around a medium's token. Like that token, they are never targets.
_START_MARKERS, _END_MARKERS = r"<\|vision_start\|>|<\|audio_bos\|>", r"<\|vision_end\|>|<\|audio_eos\|>"
# Special tokens that stand for media, or point into them. They are meant as tokens wherever they occur.
_MEDIA_MARKERS = r"(?i:image|img|vision|video|audio|box|object_ref|quad|<loc|<seg|<row_)"


class OmniTransform:
    """Calling it decodes a record's media. `measure` gives the same ids, labels and costs from their headers.

    patch_cost, second_cost: the encoder's work on one patch and on one second of audio, in units of one token.
    """

    def __init__(
        self,
        processor: MediaProcessor,
        chat_template: Any = None,
        *,
        decoder: MediaDecoder | None = None,
        locator: MediaLocator | None = None,
        train_on: str = "assistant",
        keys: Mapping[str, Any] | None = None,
        roles: Mapping[str, str] | None = None,
        caption_prompt: str = "",
        patch_cost: float = 0.25,
        second_cost: float = 12.0,
        on_unrendered: str = "refuse",
        special_tokens: str = "auto",
    ) -> None:
        check_number("data.patch_cost", patch_cost, zero=True)
        check_number("data.second_cost", second_cost, zero=True)
        self.processor, self.decoder, self.locator = processor, decoder or MediaDecoder(), locator or MediaLocator()
        if processor.grids is not None:
            self.decoder = replace(self.decoder, rule=processor.grids.rule)
        self.template = build_chat_template(chat_template, processor.processor)
        self.template.check(train_on)
        self.reader = RecordReader(self.locator, self.decoder.storage, keys, caption_prompt, roles)
        self.train_on, self.keys, self.patch_cost, self.second_cost = (
            train_on,
            self.reader.keys,
            patch_cost,
            second_cost,
        )
        self.closes_last_answer = True
        self.record_warnings, self.has_met_media = chat_warnings(on_unrendered), False
        self.tokenizer, self.on_unrendered = processor.tokenizer, on_unrendered
        markers = "|".join([_MEDIA_MARKERS, *map(re.escape, processor.tokens.values())])
        self.specials = SpecialTokens(self.tokenizer, special_tokens, markers)
        self._encoder = Encoder(processor.tokenizer)
        self._start_ids = self._encoder.start_ids
        tokens = "|".join(f"(?P<{modality}>{re.escape(token)})" for modality, token in processor.tokens.items())
        self._pattern = re.compile(f"(?:{_START_MARKERS})?(?:{tokens or '(?!)'})(?:{_END_MARKERS})?")
        self._unrendered: set[str] = set()

    def fingerprint(self) -> str:
        decoder, tokenizer = self.decoder, tokenizer_fingerprint(self.processor.tokenizer)
        options = [self.train_on, self.keys, self.patch_cost, self.second_cost, decoder.fps, decoder.max_frames]
        options += [option for option in (self.reader.caption_prompt, self.reader.roles) if option]
        options += [*self.specials.identity, *["error"] * (self.on_unrendered == "error")]
        return fingerprint(
            TRANSFORM_VERSION, tokenizer, self.processor.fingerprint(), self.template.fingerprint(), options
        )

    def cache_key(self) -> str:
        """The fingerprint together with the settings that change only some records' samples, or refuse them."""
        limits = self.decoder.max_pixels, self.decoder.max_seconds, self.locator.identity()
        reading = (
            READING_VERSION,
            list(self.specials.cache_key),
            self.processor.grids and self.processor.grids.cache_key(),
        )
        return fingerprint(self.fingerprint(), *limits, *reading)

    def dummy(self, modality: str) -> Sample:
        return self.processor.dummy(modality)

    def measure(self, record: Mapping[str, Any]) -> list[Sample]:
        renderings, references = self._render(record)
        unrendered = {kind for rendering in renderings for kind in rendering.unrendered} - {EARLIER_REASONING}
        if unrendered - self._unrendered:
            self._unrendered |= unrendered
            kinds = " and ".join(sorted(unrendered))
            logger.warning("The chat template leaves out %s, which is not trained on. %s", kinds, UNRENDERED_ADVICE)
        shapes = [self._shape(reference) for reference in references]
        expansions = [
            self.processor.measure(item.modality, shape, item.options)
            for item, shape in zip(references, shapes, strict=True)
        ]
        sounds = sum(shape for item, shape in zip(references, shapes, strict=True) if item.modality == "audio")
        return [sample for each in renderings for sample in self._samples(each, references, expansions, sounds)]

    def __call__(self, record: Mapping[str, Any]) -> list[Sample]:
        renderings, references = self._render(record)
        found, sounds = {}, 0
        media: Sample = {}
        for modality in dict.fromkeys(reference.modality for reference in references):
            alike = [reference for reference in references if reference.modality == modality]
            decoded = list(map(self._decode, alike))
            sounds += sum(map(len, decoded)) if modality == "audio" else 0
            own, fields = self.processor.process(modality, decoded, [each.options for each in alike])
            found[modality] = iter(own)
            media |= fields
        expansions = [next(found[reference.modality]) for reference in references]
        samples = [sample for each in renderings for sample in self._samples(each, references, expansions, sounds)]
        return [self.processor.with_positions(sample | media) for sample in samples]

    def _shape(self, reference: MediaReference) -> Any:
        if reference.modality == "audio":
            return self.decoder.audio_shape(reference, self.processor.sounds.sampling_rate)
        return self.decoder.image_shape(reference) if reference.modality == "image" else self.decoder.clip(reference)

    def _decode(self, reference: MediaReference) -> Any:
        if reference.modality == "audio":
            return self.decoder.audio(reference, self.processor.sounds.sampling_rate)
        if reference.modality == "video":
            return self.decoder.clip(reference), self.decoder.frames(reference)
        return self.decoder.image(reference)

    def _render(self, record: Mapping[str, Any]) -> tuple[list[Rendering], list[MediaReference]]:
        conversations, references = self.reader.read(record)
        self.has_met_media |= bool(references)
        notes = self.template.notes(conversations[0])
        for reference in references:
            if reference.modality not in self.processor.tokens:
                raise RecordError(
                    f"it has {reference.modality}, and with {self.processor.name} the loader takes only "
                    f"{', '.join(['text', *self.processor.tokens])}. Set tokenizer.name, or data.data_transform."
                )
            if not self.processor.is_grid:  # any other processor chooses the size itself
                notes.update(note("unread_media_option", name) for name in reference.options.size_names())
        prompts = (content_text(each) for each in conversations[0].messages if each["role"] == "user")
        if any(map(self.specials.is_templated, prompts)):
            notes.add(note("templated", "prompt"))
        if closes := self.closes_last_answer and self.template.leaves_last_answer_open:
            notes.add(note("closed"))
        renderings = self.specials.render(
            lambda *own: [self.template.render(each, self.train_on, closes) for each in own], conversations, notes
        )
        lost_data({kind for each in renderings for kind in each.unrendered}, self.on_unrendered, notes)
        self.record_warnings.add(notes)
        return renderings, references

    def _samples(
        self, rendering: Rendering, references: Sequence[MediaReference], expansions: Sequence[Expansion], sounds: int
    ) -> list[Sample]:
        text, spans, _, literals = self._expand(rendering, references, expansions)
        ((ids, mask),) = self._encoder.encode_spans([text], [spans], [literals])
        if self._start_ids and ids[: len(self._start_ids)].tolist() != self._start_ids:
            # As a processor does where its template writes no start token.
            ids = np.concatenate([self._start_ids, ids])
            mask = np.pad(mask, (len(self._start_ids), 0))
        for modality, token in self.processor.token_ids.items():
            here = ids == token
            wanted = [new.tokens for item, new in zip(references, expansions, strict=True) if item.modality == modality]
            if np.count_nonzero(here) != sum(wanted):
                raise RecordError(
                    f"the tokenizer does not keep its {modality} tokens whole, so features would not fit."
                )
            ids[here], mask[here] = TYPE2INDEX["input"][modality], False
        if not mask[1:].any():
            return []
        patches = sum(expansion.patches for expansion in expansions)
        seconds = sounds / self.processor.sounds.sampling_rate if sounds else 0
        cost = round(patches * self.patch_cost + seconds * self.second_cost)
        return [
            {"input_ids": ids, "labels": np.where(mask, ids, IGNORE_INDEX), "patches": patches, "encoder_cost": cost}
        ]

    def _expand(
        self, rendering: Rendering, references: Sequence[MediaReference], expansions: Sequence[Expansion]
    ) -> Rendering:
        """Replace each media token by its expansion, and move the spans and literals. No span covers the media."""
        matches = list(self._pattern.finditer(rendering.text))
        if [match.lastgroup for match in matches] != [reference.modality for reference in references]:
            raise RecordError(
                f"it has {len(references)} media, and its rendered text has {len(matches)} media tokens, or others. "
                f"Either its text holds {' or '.join(self.processor.tokens.values())}, which must go, "
                "or data.model_assets.chat_template does not render these media."
            )
        pieces: list[str] = []
        spans: list[Span] = []
        literals: list[int] = []
        done = gained = 0
        for match, expansion in zip([*matches, None], [*expansions, None], strict=True):
            end = len(rendering.text) if match is None else match.start()
            clipped = ((max(start, done), min(stop, end)) for start, stop in rendering.spans)
            spans += [(start + gained, stop + gained) for start, stop in clipped if start < stop]
            literals += [at + gained for at in rendering.literals or () if done <= at < end]
            pieces.append(rendering.text[done:end])
            if match is not None and expansion is not None:
                token = match[str(match.lastgroup)]
                # Qwen3-VL's video puts the markers around each of its steps, in place of the template's.
                is_framed = match[0].replace(token, "").endswith("<|vision_end|>") and expansion.text.endswith(
                    "<|vision_end|>"
                )
                pieces.append(expansion.text if is_framed else match[0].replace(token, expansion.text))
                done, gained = match.end(), gained + len(pieces[-1]) - len(match[0])
        return Rendering("".join(pieces), spans, literals=None if rendering.literals is None else tuple(literals))


def choose_transform(options: Mapping[str, Any]) -> tuple[Any, MediaProcessor | None]:
    """Return the transform and the processor for the builder's arguments. A user's transform may have no processor."""

    def named(*names: str) -> dict[str, Any]:
        return {name: options[name] for name in names}

    tokenizer, transform, settings = options["tokenizer"], options["data_transform"], options["processor_options"]
    if not isinstance(settings, Mapping | None):
        raise ConfigError(f"data.processor_options={settings!r} must be a mapping of settings.")
    check_transform(transform)
    decoder = MediaDecoder(**named("storage", "fps", "max_frames", "max_pixels", "max_seconds"))
    locator = MediaLocator(options["allow_urls"], options.get("media_root"), options.get("ignore_media_options"))
    if transform is not None:
        for name in filter(options.get, ("media_root", "caption_prompt")):
            raise ConfigError(f"data.data_transform reads its records itself, so data.{name} has no effect. Unset it.")
        if is_processor(tokenizer):
            return transform, MediaProcessor(tokenizer, settings)
        if tokenizer is None or options["input_token_ids"] or processor_class(tokenizer.name_or_path) is None:
            return transform, None
        return transform, MediaProcessor(tokenizer, settings)
    tokenizer = build_tokenizer(demo_processor(options["cache_dir"])) if tokenizer is None else tokenizer
    processor = MediaProcessor(tokenizer, settings)
    own = named("chat_template", "train_on", "keys", "patch_cost", "second_cost")
    own |= {
        name: options[name]
        for name in ("roles", "caption_prompt", "on_unrendered", "special_tokens")
        if name in options
    }
    return OmniTransform(processor, decoder=decoder, locator=locator, **own), processor


def demo_path(cache_dir: str, processor: MediaProcessor | None) -> str:
    """The path of demo records with the modalities that this processor takes."""
    return demo_media(cache_dir, list(processor.tokens) if processor else ["image"])
