"""The examples in the docs.

A `python` block must print the `text` block that follows it directly, or nothing. A `console`
block holds commands after `$ `, each with its output. In any output, `...` matches anything.
All exit with 0, but for a command that shows a difference or a failed test, which exits with 1.
"""

import doctest
import re
from typing import NamedTuple

_BLOCK = r"^```(python|console)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"


class Example(NamedTuple):
    language: str
    source: str
    output: str

    @property
    def status(self):
        """The exit status that the page leads its reader to expect."""
        shows_failure = re.search(r"^(different: |FAILED )|\b\d+ failed", self.output, re.M)
        return int(self.language == "console" and shows_failure is not None)

    def matches(self, output):
        return doctest.OutputChecker().check_output(self.output, output, doctest.ELLIPSIS)


def examples_in(page):
    examples = []
    for language, body, output in re.findall(_BLOCK, page.read_text(), re.M | re.S):
        if language == "python":
            examples.append(Example(language, body, output))
        else:
            for command in re.split(r"^\$ ", body, flags=re.M)[1:]:
                examples.append(Example(language, *re.split(r"(?<!\\)\n", command, maxsplit=1)))
    return examples
