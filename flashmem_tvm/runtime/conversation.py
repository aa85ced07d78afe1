"""A language model's tokenizer and conversations, over the text library; see docs/chat.md."""

import numbers
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from flashmem_tvm.errors import Error
from flashmem_tvm.runtime.host import Host, call, call_for_json, close_quietly, encode_path
from flashmem_tvm.runtime.inputs import match_inputs
from flashmem_tvm.runtime.records import ConversationStats
from flashmem_tvm.support.atomic import FilePath

Value = str | bool | int | float | None
_INT64 = 1 << 63
_STATE_FILE = "a file, such as chat.state"


class Settings(TypedDict, total=False):
    """One that is left out, or None, is the model's own. The order is the binding's."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    max_tokens: int | None
    seed: int | None
    stop_tokens: Iterable[int] | None


class Tokenizer:
    """A model's `tokenizer`. Safe from any thread."""

    def __init__(self, model: object, text: Any) -> None:
        self._model, self._text = model, text  # Dropping the model would close it.
        info = call_for_json(text["info"])
        self.has_template = bool(info["has_template"])
        self.has_encoder = bool(info["has_encoder"])
        self.stop_tokens: list[int] = info["stop_tokens"]
        self.start_tokens: list[int] = info["start_tokens"]  # for a text that has no template

    def encode(self, text: str) -> list[int]:
        """Adds no special token, and finds none in the text."""
        return _unpacked(call(self._text["encode"], _utf8("the text", text)))

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        return bytes(call(self._text["decode"], _packed(ids), int(skip_special))).decode()


class Conversation:
    """Made by `Model.conversation`. Calls from several threads take turns, but for `cancel`.

    It owns a cache, whose room comes back when it is closed or dropped.
    """

    def __init__(
        self, model: Any, host: Host, text: Any, system: str | None, values: Mapping[str, Value]
    ) -> None:
        self._model, self._host = model, host  # Dropping the model would close it.
        info = call_for_json(text["info"])
        self._vocabulary: int = info["vocabulary"]
        self.max_length: int = info["max_length"]
        arguments: list[Any] = [None if system is None else _c_string("the system prompt", system)]
        for name, value in values.items():
            arguments += (_c_string("a value's name", name), *_typed(name, value))
        self._module = call(text["conversation"], *arguments)
        self._generation: object = None  # An iterator of any other has been left behind.
        weakref.finalize(self, close_quietly, self._module["close"])

    @property
    def length(self) -> int:
        """How many tokens it holds."""
        return self.stats.length

    @property
    def tokens(self) -> list[int]:
        return _unpacked(call(self._module["tokens"]))

    @property
    def stats(self) -> ConversationStats:
        return ConversationStats.from_json(call_for_json(self._module["info"]))

    def reply(self, message: str, **settings: Unpack[Settings]) -> Iterator[str]:
        """The reply to a user's message, in pieces of whole characters, made as they are taken."""
        return self._pieces(self._begin(_utf8("the message", message), settings))

    def encode(self, inputs: Mapping[str, Any]) -> None:
        """Runs the model's encoder on arrays, by name, and forgets all tokens."""
        entries = self._model.info.entries
        has_encoder = self._model.tokenizer.has_encoder  # If not, the library says so.
        arrays = match_inputs(entries, inputs, "encode")[1] if has_encoder else [np.zeros(1)]
        call(self._module["encode"], *map(self._host.tensor_from, arrays))

    def feed(self, ids: Iterable[int]) -> np.ndarray:
        """Adds any number of tokens, and returns the last one's logits."""
        logits, fetch = self._host.empty_tensor((self._vocabulary,), "float32")
        call(self._module["feed"], _packed(ids), logits)
        return fetch()

    def generate(self, **settings: Unpack[Settings]) -> Iterator[int]:
        """The tokens that continue the conversation, made as they are taken."""
        return self._tokens(self._begin(None, settings))

    def generate_text(self, **settings: Unpack[Settings]) -> Iterator[str]:
        """As `generate`, but in pieces of whole characters."""
        return self._pieces(self._begin(None, settings))

    def cancel(self) -> None:
        """Ends the generation that has begun, or makes a `feed` in progress fail."""
        call(self._module["cancel"])

    def rewind(self, length: int) -> None:
        """Goes back to when the conversation had `length` tokens."""
        call(self._module["rewind"], _integer("the length to rewind to", length, 0))

    def save(self, path: FilePath) -> None:
        call(self._module["save"], encode_path(path, _STATE_FILE))

    def restore(self, path: FilePath) -> None:
        """Replaces the conversation, with its system prompt and values."""
        call(self._module["restore"], encode_path(path, _STATE_FILE))

    def close(self) -> None:
        call(self._module["close"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, message: bytes | None, settings: Mapping[str, Any]) -> object:
        names = list(Settings.__annotations__)
        if unknown := sorted(settings.keys() - names):
            raise Error(f"{unknown[0]} is not a setting; choose from {', '.join(names)}")
        call(self._module["begin"], message, *(_setting(x, settings.get(x)) for x in names))
        self._generation = object()
        return self._generation

    def _tokens(self, generation: object) -> Iterator[int]:
        step = self._module["next_token"]
        while self._generation is generation and (token := call(step)) >= 0:
            yield token

    def _pieces(self, generation: object) -> Iterator[str]:
        step = self._module["next_piece"]
        while self._generation is generation and (piece := call(step)) is not None:
            if piece:
                yield piece.decode()


def _setting(name: str, value: Any) -> Any:
    if value is None:
        return None
    if name == "stop_tokens":
        return _packed(value)
    if name == "seed":  # Its 64 bits travel as a signed integer.
        return (_integer(name, value, -_INT64, 2 * _INT64) + _INT64) % (2 * _INT64) - _INT64
    if name in ("top_k", "max_tokens"):
        return _integer(name, value, int(name == "max_tokens"))
    if not isinstance(value, numbers.Real):
        raise Error(f"{name} cannot be {value!r}; give a number")
    # In C, 0 turns these two off. In transformers, it keeps one token or is refused.
    if value == 0 and name == "repetition_penalty":
        raise Error(f"{name} cannot be 0; give 1 for none, or a positive number such as 1.1")
    return sys.float_info.min if value == 0 and name == "top_p" else float(value)


def _integer(what: str, value: Any, least: int, beyond: int = _INT64) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) < beyond:
        bound = "" if least < 0 else f", {least} or more"
        raise Error(f"{what} cannot be {value!r}; give a whole number of 64 bits{bound}")
    return int(value)


def _typed(name: str, value: Any) -> tuple[int, Any]:
    """A template's value, after its flashmem_value_type."""
    if value is None:
        return 0, 0
    if isinstance(value, bool | np.bool_):
        return 1, int(value)
    if isinstance(value, numbers.Integral):
        return 2, _integer(name, value, -_INT64)
    if isinstance(value, numbers.Real):
        return 3, float(value)
    if isinstance(value, str):
        return 4, _c_string(name, value)
    raise Error(
        f"the template's value {name} cannot be a {type(value).__name__}; "
        "give a string, a number, a boolean or None"
    )


def _packed(ids: Iterable[int]) -> bytes:
    """A batch of one, as a tokenizer of transformers gives, will do too."""
    remedy = "give a list of token ids, such as `model.tokenizer.encode` makes"
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise Error(f"token ids cannot be a {type(ids).__name__}; {remedy}")
    try:
        array = np.asarray(ids if hasattr(ids, "__array__") else list(ids))
    except ValueError:
        raise Error(f"the token ids are ragged; {remedy}") from None
    if array.size and (array.dtype.kind not in "iu" or array.shape[:-1] not in ((), (1,))):
        raise Error(f"token ids cannot be {array.dtype} of shape {array.shape}; {remedy}")
    narrow = array.astype("<i4")
    if (wrong := array[narrow != array]).size:
        raise Error(f"token id {wrong[0]} is outside the vocabulary; {remedy}")
    return narrow.tobytes()


def _unpacked(packed: bytes) -> list[int]:
    return np.frombuffer(bytes(packed), "<i4").tolist()


def _utf8(what: str, text: str) -> bytes:
    if not isinstance(text, str):
        raise Error(f"{what} cannot be a {type(text).__name__}; give a string")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{what} is not Unicode at character {error.start}; give UTF-8") from None


def _c_string(what: str, text: str) -> bytes:
    if b"\0" in (encoded := _utf8(what, text)):
        raise Error(f"{what} holds a zero character; remove it")
    return encoded
