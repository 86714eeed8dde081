"""The pre-tokenizers that a GGUF can name in `tokenizer.ggml.pre`, which split a text into words before BPE.

The names are those of llama.cpp's llama-vocab.cpp. Where its regex engine makes it approximate a model's own pattern,
this has the model's own. `make check-llama-cpp` compares every name with llama.cpp.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the pieces that the one before it left. The syntax is Oniguruma's.
    whole_words: bool = False  # A word that is itself a token is not merged from its letters.
    adds_bos: bool = False  # Unless the file says otherwise.
    is_byte_level: bool = True  # Otherwise a space is written as in SentencePiece, and bytes are only a fallback.


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # A word takes one space or sign before it.
_WORD = _LEAD + r"\p{L}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # Groups of three digits, counted from the right.
_HAN_AND_KANA = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_HAN_TO_HANGUL = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_LINES = r"[^\n]+|\n+"


def _any(*patterns: str) -> str:
    return "|".join(patterns)


def _cased_words(ending: str = f"{_CONTRACTION}?", only: str = "") -> str:
    """A new word starts where lower case turns to upper case."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + only + "]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + only + "]"
    return _any(f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}")


def _like_gpt4(word: str = _WORD, number: str = _DIGIT, signs: str = _SIGNS, spaces: str = _SPACES) -> str:
    return _any(_CONTRACTION, word, number, signs, spaces)


def _like_deepseek3(signs: str = r" ?[\p{P}\p{S}]+[\r\n]*", spaces: str = _SPACES) -> str:
    return _any(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", signs, spaces)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2, _LLAMA3 = _like_gpt4(), _like_gpt4(number=_THREE_DIGITS)
_QWEN35 = _like_gpt4(_LEAD + r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_GPT4O = _any(_cased_words(), _THREE_DIGITS, _SIGNS_AND_SLASHES, _SPACES)
_TEKKEN = _any(_cased_words(""), _DIGIT, _SIGNS_AND_SLASHES, _SPACES)
_TEKKEN_THOUSANDS = _any(_cased_words(""), _THOUSANDS, r"\p{N}{1,2}", _SIGNS_AND_SLASHES, _SPACES)
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_SPACES_IN_POWERS_OF_TWO = _any(
    r"\s*[\r\n]+", *(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")), r"\s"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # These are the letters that have a case, except for some that DeepSeek's list leaves out.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{A7FA}"
    r"\x{AB30}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"\s+$",
    _HAN_TO_HANGUL,
    _DIGITS,
)
_AFMOE_SCRIPTS = (
    r"[\x{3400}-\x{4DBF}\x{4E00}-\x{D7FF}\x{E000}-\x{FAFF}\x{3040}-\x{30FF}\x{FF65}-\x{FF9F}\x{2F00}-\x{2FDF}"
    r"\x{E40}-\x{EFF}\x{1780}-\x{17FF}\x{1000}-\x{109F}\x{1100}-\x{11FF}]+"
)
_YOUTU_SCRIPTS = _any(
    r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+",
    r"[\x{FF01}\x{2026}\x{201C}\x{201D}\x{2018}\x{2019}\x{2014}\x{FF1A}\x{FF1B}\x{FF0C}\x{3001}-\x{303F}"
    r"\x{FE30}-\x{FE4F}]+",
    r"[\x{3105}-\x{312F}]+",
    _HAN_AND_KANA,
)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2)
_KIMI = _any(r"\p{Han}+", _cased_words(only=r"&&[^\p{Han}]"), _THREE_DIGITS, _SIGNS, _SPACES)
_EXAONE_MOE = _like_gpt4(_LEAD + r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", signs=r" ?[^\s\p{L}\p{N}]+[\r\n/]?")

_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Splitting((_LLAMA3,), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
    "glm4 glm5": Splitting((_LLAMA3,), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": Splitting((_QWEN2,)),
    "qwen35": Splitting((_QWEN35,)),
    "tekken pixtral": Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
    "tekken-num3": Splitting((_TEKKEN_THOUSANDS,), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splitting((_GPT4O,)),
    "inkling2 granite-embed-multi-97m": Splitting((_GPT4O,), whole_words=True),
    "tiny_aya cohere2moe": Splitting((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "deepseek-llm": Splitting(_DEEPSEEK_LLM),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_TO_HANGUL, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _like_deepseek3())),
    "spark2_5": Splitting(
        (_THREE_DIGITS, _HAN_AND_KANA, _like_deepseek3(r" ?[\p{P}\p{S}]+", r"[\r\n]|\s+(?!\S)|\s+"), _DIGIT)
    ),
    "afmoe": Splitting((_THOUSANDS, _AFMOE_SCRIPTS, _like_deepseek3())),
    "flint": Splitting((_THREE_DIGITS, _HAN_AND_KANA, _any(_cased_words(), r" ?[\p{P}\p{S}]+[\r\n]*", _SPACES))),
    "youtu": Splitting((_YOUTU_SCRIPTS, _any(_cased_words(), _DIGIT, _SIGNS_AND_SLASHES, _SPACES)), whole_words=True),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "chameleon": Splitting(_CHAMELEON, adds_bos=True),
    "kimi-k2": Splitting((_KIMI,)),
    "jais-2": Splitting((_like_gpt4(number=_THREE_DIGITS, spaces=_SPACES_IN_POWERS_OF_TWO),)),
    "seed-coder": Splitting((_like_gpt4(signs=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "ufakzeka": Splitting((_any(_WORD, _DIGIT, _SIGNS, _SPACES),)),
    "laguna": Splitting((_LINES, _QWEN2)),
    "exaone-moe": Splitting((_EXAONE_MOE,)),
    "minicpm5": Splitting((_THREE_DIGITS, _like_gpt4(number=_DIGITS)), whole_words=True),
    "k2-horizon": Splitting((_like_gpt4(_LEAD + r"[\p{L}\p{M}\x{200C}\x{200D}]+", _THREE_DIGITS),)),
    "superbpe": Splitting((_DIGITS, r"(?=(\d{3})+(?!\d))")),
    "zonos3": Splitting((_any(_THREE_DIGITS, r" ?[^\s\p{L}\p{N}]{2,}[\r\n/]*", r" +(?!\S)"),)),
    "gemma4 granite-embed-multi-311m": Splitting((_LINES,), adds_bos=True, is_byte_level=False),
    "sarvam-moe domyn-small": Splitting((_LINES,), is_byte_level=False),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
