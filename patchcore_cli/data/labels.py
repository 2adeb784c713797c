"""Parse labels: the text in a table cell or a directory name that says normal or anomalous."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from patchcore_cli.defects import UNKNOWN
from patchcore_cli.errors import PatchcoreError

NORMAL_WORDS = r"goods?|ok(ay)?|pass(ed)?|normal|accept(ed)?"
ANOMALOUS_WORDS = (
    r"bad|ng|nok|nio|fail(s|ed|ures?)?|defect(s|ives?)?|anomal(y|ies|ous)|abnormal|faulty"
    r"|reject(s|ed)?"
)
VERDICT = re.compile(
    rf"\b(?P<negation>(no|not|non|without) ?)?((?P<normal>{NORMAL_WORDS})|{ANOMALOUS_WORDS})"
    r"(?P<free> ?free)?\b",
    re.IGNORECASE,
)
SEPARATORS_AND_INDICES = re.compile(r"^[\d_]+|[\d\s._-]+$|(?<=\w)[\s./_-]+")
ORDINAL = re.compile(r"\bno[\W_]*\d+", re.IGNORECASE)  # As in "No. 3", which is no negation.
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
BOOLEAN_WORDS = ("true", "false", "yes", "no", "y", "n", "0")


@dataclass(frozen=True)
class Label:
    text: str
    """As the user wrote it."""
    is_normal: bool
    defect_type: str | None = None
    is_inferred: bool = False
    """The text names no verdict. It is anomalous only because it is not known to mean normal."""

    def __str__(self) -> str:
        if self.defect_type:
            return f"defective, of the type {self.defect_type}"
        return "good" if self.is_normal else "defective"


NORMAL = Label("good", is_normal=True)
ANOMALOUS = Label("bad", is_normal=False)


def parse_label(text: str) -> Label:
    """A verdict if the whole `text` is one, apart from separators and an index; else a type.

    So `OK`, `0_good` and `defect-free` are normal, and `root_pass_crack` and `nicht ok` are not.
    """
    letters = SEPARATORS_AND_INDICES.sub("", unicodedata.normalize("NFKC", text).strip())
    if match := VERDICT.fullmatch(letters):
        return Label(text, _is_normal_verdict(match))
    return Label(text, is_normal=False, defect_type=text, is_inferred=True)


def parse_directory_label(names: Sequence[str]) -> Label:
    """The label of nested directories, such as `scratch`, `OK/S0001` or `NG/scratch/S0001`."""
    first, *others = map(parse_label, names)
    for other in others:
        if other.is_normal != first.is_normal and not other.is_inferred:
            raise PatchcoreError(
                f"{'/'.join(names)} has conflicting labels: {first.text} is read as {first}, and "
                f"{other.text} as {other}; put the directories with the labels at the top level"
            )
    defect_type = others[0].defect_type if others else None
    if first.is_normal or first.defect_type or (defect_type or UNKNOWN).casefold() == UNKNOWN:
        return first
    return Label("/".join(names[:2]), is_normal=False, defect_type=defect_type)


def check_label(label: Label, allow_codes: bool = True) -> None:
    """Refuse a defect type that may have been meant as normal.

    With `allow_codes`, a text as short as A or 12 is a defect type too.
    """
    word = label.text.casefold()
    is_code = sum(map(str.isalpha, word)) < 3
    is_typo = word[:1] in "gn" and difflib.get_close_matches(word, ("good", "normal"), cutoff=0.8)
    is_ambiguous = (
        word in BOOLEAN_WORDS
        or not any(map(str.isalnum, word))
        or (is_code and not allow_codes)
        or is_typo
    )
    if re.search(r"[\0-\x1f]", word) or (label.is_inferred and is_ambiguous):
        raise PatchcoreError(
            f"the label {label.text} is unclear; write good, defective or the defect type, or "
            "leave the image out"
        )


def split_words(name: str) -> list[str]:
    """In lower case, without serial numbers."""
    words = []
    for token in re.findall(r"[^\W_]+", ORDINAL.sub(" ", UUID.sub(" ", name))):
        if match := re.fullmatch(r"(?:(\D{3,})\d+|\d*)(\D+)\d*", token):
            for word in filter(None, match.groups()):
                camel_case = re.split(r"(?<=[a-zA-Z][a-z])(?=[A-Z])", word)
                words += [word] if VERDICT.fullmatch(word) else camel_case
    return [word.lower() for word in words]


def find_verdicts(name: str) -> set[bool]:
    """For each verdict word anywhere in `name`, whether it means normal.

    Such a word may be a reason to refuse or to report a name, but never makes it a normal label.
    """
    return set(map(_is_normal_verdict, VERDICT.finditer(" ".join(split_words(name)))))


def _is_normal_verdict(match: re.Match[str]) -> bool:
    is_negated = match["negation"] or (match["free"] and not match["normal"])
    return bool(match["normal"]) != bool(is_negated)
