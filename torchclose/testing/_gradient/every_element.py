"""The default check, which steps each element in turn."""

import torch

from .rows import Numeric
from .subject import Subject
from .verdict import Verdict

__tracebackhide__ = True


def check_every_element(subject: Subject) -> None:
    table = subject.given.new_empty(len(Numeric._fields), *subject.given.shape)
    for element in range(subject.given.shape[1]):
        table[:, :, element] = torch.stack(subject.column(element, refined=False))
    doubtful = Verdict(subject, slice(None), Numeric(*table)).doubtful_elements()
    if not doubtful.any():
        return
    subject.differences.measure_noise(expects_slope=bool(subject.given.any()))
    for element in doubtful.nonzero()[:, 0].tolist():
        table[:, :, element] = torch.stack(subject.column(element, refined=True))
    Verdict(subject, slice(None), Numeric(*table)).enforce()
