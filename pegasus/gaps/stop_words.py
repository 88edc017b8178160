"""Words that sentence scores ignore."""

from pegasus import charsets, files
from pegasus.errors import UserError
from pegasus.text import words

# The 127 words of NLTK's older English list, which come from Snowball's and which PEGASUS used.
_ENGLISH = """
    a about above after again against all am an and any are as at be because been before being below
    between both but by can did do does doing don down during each few for from further had has have
    having he her here hers herself him himself his how i if in into is it its itself just me more
    most my myself no nor not now of off on once only or other our ours ourselves out over own s
    same she should so some such t than that the their theirs them themselves then there these they
    this those through to too under until up very was we were what when where which while who whom
    why will with you your yours yourself yourselves
"""


def load(name: str) -> frozenset[str]:
    if name in ("english", ""):
        return frozenset(_ENGLISH.split() if name else ())
    path, fix = (
        files.user_path(name),
        'Set parser_rouge_stopwords_filename to a file, english or "".',
    )
    with files.reported(f"read the stop words in {name}", fix):
        try:
            return frozenset(words.words(charsets.decode(path.read_bytes())))
        except charsets.UnknownEncoding as error:
            raise UserError(f"{name} is {error}") from None
