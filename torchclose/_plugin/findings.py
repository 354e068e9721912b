"""What the plugin has found, in a form that processes can send each other and add up."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .._core.text import strict_json
from .sites import Site

_FORMAT_VERSION = 2


@dataclass
class Findings:
    """The counts and the sites of one process, or of a whole run after `total`."""

    taken_over: int = 0
    not_measured: int = 0
    crashed_tests: list[str] = field(default_factory=list)
    by_line: dict[tuple[str, int], Site] = field(default_factory=dict)

    def add(self, site: Site) -> None:
        """Merges the site into the one that is known for its line.

        It may keep and change `site`.
        """
        known = self.by_line.setdefault((site.file, site.line), site)
        if known is not site:
            known.merge(site)

    def take(self) -> str | None:
        """Returns all that was found since the last call as JSON text, or None, and forgets it."""
        counts, sites = (self.taken_over, self.not_measured), self.by_line.values()
        self.taken_over, self.not_measured, self.by_line = 0, 0, {}
        if not any(counts) and not sites:
            return None
        return json.dumps([*counts, list(map(vars, sites))], default=list)

    @staticmethod
    def total(batches: Iterable[str], crashed_tests: list[str]) -> "Findings":
        """Adds up the texts that `take` returned, in any process and in any order."""
        total = Findings(crashed_tests=sorted(crashed_tests))
        for taken_over, not_measured, sites in map(json.loads, batches):
            total.taken_over += taken_over
            total.not_measured += not_measured
            for site in (Site(**fields) for fields in sites):
                total.add(_with_its_types(site))
        return total

    def sites(self) -> list[Site]:
        """Sorts the sites: where zeros would pass, then other warnings, then by share used."""
        return sorted(
            self.by_line.values(),
            key=lambda s: (
                "zeros_would_pass" not in s.warnings,
                not s.warnings,
                not s.nonfinite_mismatches,
                -s.tolerance_used,
                s.file,
                s.line,
            ),
        )

    def write(self, path: Path) -> None:
        """Writes the report of --torchclose-audit-json."""
        report = {
            "format_version": _FORMAT_VERSION,
            "not_measured": self.not_measured,
            "crashed_tests": self.crashed_tests,
            "sites": [site.as_json() for site in self.sites()],
        }
        path.write_text(strict_json(report) + "\n")


def _with_its_types(site: Site) -> Site:
    """Restores the sets and tuples of a site, of which JSON has made lists."""
    return dataclasses.replace(
        site,
        functions=set(site.functions),
        tolerances={(rtol, atol) for rtol, atol in site.tolerances},
        closest=site.closest and (*site.closest,),
        sufficient=(*site.sufficient,),
    )
