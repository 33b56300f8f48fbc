"""The transform of `data=omni`, which turns a conversation with media into a sample."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hyper_parallel.data.constants import TYPE2INDEX
from hyper_parallel.data.errors import ConfigError, RecordError, check_bool, check_number
from hyper_parallel.data.fields import Sample
from hyper_parallel.data.hashing import fingerprint
from hyper_parallel.data.logger import logger
from hyper_parallel.data.omni.decoder import MediaDecoder
from hyper_parallel.data.omni.demo import demo_media, demo_processor
from hyper_parallel.data.omni.grounding import COLUMN, grounded, objects_of
from hyper_parallel.data.omni.processor import Expansion, MediaFields, MediaProcessor
from hyper_parallel.data.omni.records import RecordReader, References
from hyper_parallel.data.omni.references import MediaLocator, MediaReference
from hyper_parallel.data.online.event_log import EVENTS
from hyper_parallel.data.prepare.reading import READING_VERSION
from hyper_parallel.data.processor_files import processor_class
from hyper_parallel.data.record_warnings import EARLIER_REASONING, UNRENDERED_ADVICE, chat_warnings, lost_data, note
from hyper_parallel.data.text.build_tokenizer import build_tokenizer, tokenizer_fingerprint
from hyper_parallel.data.text.chat_template import TEMPLATE_DATE, Rendering, build_chat_template
from hyper_parallel.data.text.conversation import Conversation
from hyper_parallel.data.text.conversation.form import content_text
from hyper_parallel.data.text.encoder import Encoder, Span
from hyper_parallel.data.text.preference import join_pair_sides, pair_notes, render_pair
from hyper_parallel.data.text.special_tokens import SpecialTokens
from hyper_parallel.data.text.tokenised import masked_samples
from hyper_parallel.data.transform import check_transform
from hyper_parallel.data.vocabulary import is_processor

# Raise it when a record would give other ids, labels or costs.
TRANSFORM_VERSION = 1
# The tokens that templates put around a medium's token. Like that token, they are never targets.
_START_MARKERS, _END_MARKERS = r"<\|vision_start\|>|<\|audio_bos\|>", r"<\|vision_end\|>|<\|audio_eos\|>"
# Special tokens that stand for media, or point into them. They are meant as tokens wherever they occur.
_MEDIA_MARKERS = r"(?i:image|img|vision|video|audio|box|object_ref|quad|<loc|<seg|<row_)"

_Encoded = tuple[np.ndarray, np.ndarray]


class _Drawn(NamedTuple):
    """What becomes one sample: a conversation, or a pair's two sides with their prompt. Each side has its media."""

    sides: Sequence[Rendering]
    references: Sequence[References]
    prompt: Rendering | None = None


class _Media(NamedTuple):
    """A conversation's media: each one's expansion, their samples of sound, and their fields if they were decoded."""

    expansions: Sequence[Expansion]
    sounds: int
    fields: MediaFields


class OmniTransform:
    """Calling it decodes a record's media. `measure` gives the same ids, labels and costs from their headers.

    patch_cost, second_cost: the encoder's work on one patch and on one second of audio, in units of one token.
    pairs: a record gives the pairs that `data=preference` would, and each side holds its media.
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
        pairs: bool = False,
        template_date: str = TEMPLATE_DATE,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        check_bool("data.pairs", pairs)
        if pairs and train_on != "assistant":
            raise ConfigError(f"data.train_on={train_on} does not go with data.pairs=true. Unset one of them.")
        check_number("data.patch_cost", patch_cost, zero=True)
        check_number("data.second_cost", second_cost, zero=True)
        self.processor, self.decoder, self.locator = processor, decoder or MediaDecoder(), locator or MediaLocator()
        if processor.grids is not None:
            self.decoder = replace(self.decoder, rule=processor.grids.rule)
        self.template = build_chat_template(
            chat_template, processor.processor, date=template_date, options=template_options
        )
        self.template.check(train_on)
        self.reader = RecordReader(self.locator, self.decoder.storage, keys, caption_prompt, roles, pairs)
        self.chat_reader, self.has_pairs = self.reader.chat_reader, pairs
        is_named = any(map(self.reader.keys.get, ("messages", "prompt", "completion", "chosen", "caption")))
        self.optional_columns = () if is_named else (EVENTS,)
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
        options += [*self.specials.identity, *["error"] * (self.on_unrendered == "error"), *["pairs"] * self.has_pairs]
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
        drawn = self._render(record)
        unrendered = {kind for each in drawn for side in each.sides for kind in side.unrendered} - {EARLIER_REASONING}
        if unrendered - self._unrendered:
            self._unrendered |= unrendered
            kinds = " and ".join(sorted(unrendered))
            logger.warning("The chat template leaves out %s, which is not trained on. %s", kinds, UNRENDERED_ADVICE)
        return self._samples(drawn, self._measured)

    def __call__(self, record: Mapping[str, Any]) -> list[Sample]:
        return list(map(self.processor.with_positions, self._samples(self._render(record), self._decoded)))

    def _measured(self, references: References) -> _Media:
        shapes = list(zip(references, map(self._shape, references), strict=True))
        expansions = [self.processor.measure(item.modality, shape, item.options) for item, shape in shapes]
        return _Media(expansions, sum(shape for item, shape in shapes if item.modality == "audio"), {})

    def _decoded(self, references: References) -> _Media:
        found, sounds = {}, 0
        media: MediaFields = {}
        for modality in dict.fromkeys(reference.modality for reference in references):
            alike = [reference for reference in references if reference.modality == modality]
            decoded = list(map(self._decode, alike))
            sounds += sum(map(len, decoded)) if modality == "audio" else 0
            own, fields = self.processor.process(modality, decoded, [each.options for each in alike])
            found[modality] = iter(own)
            media |= fields
        return _Media([next(found[reference.modality]) for reference in references], sounds, media)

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

    def _render(self, record: Mapping[str, Any]) -> list[_Drawn]:
        notes: set[str] = set()
        drawn = (self._render_pairs if self.has_pairs else self._render_conversations)(record, notes)
        lost_data(
            {kind for each in drawn for side in each.sides for kind in side.unrendered}, self.on_unrendered, notes
        )
        notes -= {note("unused", COLUMN)} if note("grounded") in notes else set()
        self.record_warnings.add(notes)
        return drawn

    def _render_conversations(self, record: Mapping[str, Any], notes: set[str]) -> list[_Drawn]:
        if closes := self.closes_last_answer and self.template.leaves_last_answer_open:
            notes.add(note("closed"))

        def draw(each: Conversation) -> list[Rendering]:
            return [self.template.render(each, self.train_on, closes)]

        drawn = []
        for conversation, references in zip(*self.reader.read_each(record, notes), strict=True):
            notes.update(self.template.notes(conversation))
            checked = [self._checked(conversation, references, record, notes)]
            drawn.append(_Drawn(self.specials.render(draw, checked, notes), [references]))
        return drawn

    def _render_pairs(self, record: Mapping[str, Any], notes: set[str]) -> list[_Drawn]:
        pairs, references = self.reader.read_pairs(record, notes)
        drawn = []
        for pair, *own in zip(pairs, references[::2], references[1::2], strict=True):
            notes.update(pair_notes(self.template, pair))
            sides = [self._checked(side, media, record, notes) for side, media in zip(pair[:2], own, strict=True)]
            prompt, *both = self.specials.render(
                lambda *each, shared=pair.shared: render_pair(self.template, each, shared), sides, notes
            )
            if both[0].text == both[1].text and own[0] == own[1]:
                notes.add(note("equal"))
            elif not pair.chosen.is_rejected:
                drawn.append(_Drawn(both, own, prompt))
        return drawn

    def _checked(
        self, conversation: Conversation, references: References, record: Mapping[str, Any], notes: set[str]
    ) -> Conversation:
        """Check that the processor takes the conversation's media, and fill in its boxes."""
        self.has_met_media |= bool(references)
        for reference in references:
            if reference.modality not in self.processor.tokens:
                raise RecordError(
                    f"it has {reference.modality}, and with {self.processor.name} the loader takes only "
                    f"{', '.join(['text', *self.processor.tokens])}. Set tokenizer.name, or data.data_transform."
                )
            if not self.processor.is_grid:  # any other processor chooses the size itself
                notes.update(note("unread_media_option", name) for name in reference.options.size_names())
        prompts = (content_text(each) for each in conversation.messages if each["role"] == "user")
        if any(map(self.specials.is_templated, prompts)):
            notes.add(note("templated", "prompt"))
        if (objects := objects_of(record)) is None or COLUMN in (self.locator.ignored or ()):
            return conversation
        images = [each for each in references if each.modality == "image"]
        filled = grounded(conversation, objects, images, self.decoder.image_shape, self.processor)
        notes.update([note("grounded")] * (filled is not conversation))
        return filled

    def _samples(self, drawn: Sequence[_Drawn], load: Callable[[References], _Media]) -> list[Sample]:
        """Media that several conversations or sides share are loaded once."""
        load, samples = cache(load), []
        for renderings, references, prompt in drawn:
            media = list(map(load, references))
            sides = list(map(self._encode, renderings, references, [each.expansions for each in media]))
            made = masked_samples(*sides[0]) if prompt is None else self._pair(prompt, sides, references, media)
            patches = sum(expansion.patches for each in media for expansion in each.expansions)
            sounds = sum(each.sounds for each in media)
            seconds = sounds / self.processor.sounds.sampling_rate if sounds else 0
            costs = {"patches": patches, "encoder_cost": round(patches * self.patch_cost + seconds * self.second_cost)}
            samples += [sample | costs | _joined([each.fields for each in media]) for sample in made]
        return samples

    def _pair(
        self, prompt: Rendering, sides: Sequence[_Encoded], references: Sequence[References], media: Sequence[_Media]
    ) -> list[Sample]:
        """Where the sides' media differ in size, so do their prompts, and each side's targets follow its own."""
        count = len(self._pattern.findall(prompt.text))
        prompts = [
            self._encode(prompt, own[:count], each.expansions[:count])[0]
            for own, each in zip(references, media, strict=True)
        ]
        return join_pair_sides(prompts, sides)

    def _encode(self, rendering: Rendering, references: References, expansions: Sequence[Expansion]) -> _Encoded:
        """The ids, with placeholders for the media, and the mask of the targets."""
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
        return ids, mask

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


def _joined(parts: Sequence[MediaFields]) -> MediaFields:
    """The fields of a pair's sides, or of one conversation, which are not copied."""
    if len(parts) == 1:
        return parts[0]
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: np.concatenate([part[name] for part in parts if name in part]) for name in names}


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
        for name in filter(options.get, ("media_root", "caption_prompt", "pairs")):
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
        for name in (
            "roles",
            "caption_prompt",
            "on_unrendered",
            "special_tokens",
            "pairs",
            "template_date",
            "template_options",
        )
        if name in options
    }
    return OmniTransform(processor, decoder=decoder, locator=locator, **own), processor


def demo_path(cache_dir: str, processor: MediaProcessor | None) -> str:
    """The path of demo records with the modalities that this processor takes."""
    return demo_media(cache_dir, list(processor.tokens) if processor else ["image"])
