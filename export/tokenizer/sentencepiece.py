"""Rebuilds a SentencePiece model in the tokenizers library, so that both give the same ids.

transformers' own conversion loses a text's leading space, and leaves control pieces as plain text.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Literal

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ...runtime.errors import EngineboxError

Marking = Literal["every", "first", "never"]
"""Which of the runs of text between control tokens begin with a word marker."""

_MARKER = "▁"
# Low enough that a Unigram model never spells text with a control or byte piece.
_UNUSED_SCORE = -1e4


class SentencePieceModel:
    def __init__(self, file: Path) -> None:
        from sentencepiece import sentencepiece_model_pb2

        self._file = file
        self._model = sentencepiece_model_pb2.ModelProto()
        content = file.read_bytes()
        try:
            self._model.ParseFromString(content)
        except Exception:  # protobuf's DecodeError, which comes with no type hints
            self._model.Clear()
        # It comes after the pieces, so a file that is cut between two of them lacks it.
        if not self._model.HasField("normalizer_spec"):
            raise EngineboxError(
                f"{file} is cut off, or is no SentencePiece model. Download it again, with "
                "`hf download --force-download` or `git lfs pull`."
            )

    @property
    def named_tokens(self) -> dict[str, str]:
        trainer, pieces = self._model.trainer_spec, self._model.pieces
        ids = {name: getattr(trainer, f"{name}_id") for name in ("bos", "eos", "unk", "pad")}
        return {f"{name}_token": pieces[index].piece for name, index in ids.items() if index >= 0}

    def converted(self, marking: Marking) -> Tokenizer:
        if self._model.trainer_spec.treat_whitespace_as_suffix:
            raise self._unsupported("treat_whitespace_as_suffix")
        if not self._model.normalizer_spec.add_dummy_prefix:
            marking = "never"
        elif marking == "first" and self._model.normalizer_spec.remove_extra_whitespaces:
            marking = "every"  # the library no longer counts a run as the first once its start is stripped

        tokenizer = Tokenizer(self._word_model())
        tokenizer.normalizer = self._normalizer(marking)
        if marking == "first":
            # One Metaspace would not mark a text that begins with a space, as SentencePiece does.
            add_space = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
            respell = pre_tokenizers.Metaspace(_MARKER, prepend_scheme="never", split=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([add_space, respell])
        steps = [decoders.Replace(_MARKER, " "), decoders.ByteFallback(), decoders.Fuse()]
        if marking != "never":
            steps.append(decoders.Strip(" ", left=1))
        tokenizer.decoder = decoders.Sequence(steps)

        control = self._pieces("CONTROL", "UNKNOWN")
        tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in control])
        tokenizer.add_tokens([AddedToken(piece, normalized=True) for piece in self._pieces("USER_DEFINED")])
        return tokenizer

    def _pieces(self, *kinds: str) -> dict[str, float]:
        """With their scores."""
        wanted = {self._model.SentencePiece.Type.Value(kind) for kind in kinds}
        return {entry.piece: entry.score for entry in self._model.pieces if entry.type in wanted}

    def _word_model(self) -> Any:
        trainer = self._model.trainer_spec
        pieces = [entry.piece for entry in self._model.pieces]
        scores = self._pieces("NORMAL")
        if trainer.model_type == trainer.UNIGRAM:
            scored = [(piece, scores.get(piece, _UNUSED_SCORE)) for piece in pieces]
            return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
        if trainer.model_type != trainer.BPE:
            raise self._unsupported(f"model_type {trainer.ModelType.Name(trainer.model_type)}")
        return models.BPE(
            {piece: index for index, piece in enumerate(pieces)},
            _merges(scores),
            unk_token=pieces[trainer.unk_id],
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
        )

    def _normalizer(self, marking: Marking) -> Any:
        spec = self._model.normalizer_spec
        steps = []
        if spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        steps.append(normalizers.Replace(" ", _MARKER))
        if marking == "every":
            steps.append(normalizers.Prepend(_MARKER))
            # User-defined pieces pass through the normaliser too, and with a marker would match only as words.
            if user_defined := "|".join(map(re.escape, self._pieces("USER_DEFINED"))):
                steps.append(normalizers.Replace(Regex(rf"\A{_MARKER}(?=(?:{user_defined})\z)"), ""))
        return normalizers.Sequence(steps)

    def _unsupported(self, setting: str) -> EngineboxError:
        return EngineboxError(
            f"{self._file} was trained with {setting}, which is not supported. Name another with --tokenizer."
        )


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece stores none: it joins whichever neighbours make the piece with the best score."""
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Runs of spaces all score the same, and then the leftmost pair wins: the one that has grown already.
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
