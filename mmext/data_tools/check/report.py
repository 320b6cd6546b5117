"""The result of ``mmext check-data``, and its text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mmext.datasets import Problem, SplitLabels
from mmext.datasets.problems import errors_in, warnings_in
from mmext.utils import format_table
from mmext.utils.text import printable

from .anchors import AnchorMatches
from .annotations import SplitAnnotations
from .imagery import BULK, band_ranges, count_kinds

ANGLES = (0, 30, 60, 90, 120, 150)
"""The middles of the ranges in which angles are counted, in degrees."""

_PROBLEMS_SHOWN = 10
Percentiles = tuple[float, float, float]


@dataclass(frozen=True)
class ClassSummary:
    """One class in one split.

    Attributes:
        name: The class.
        objects: All its objects.
        images: The images that have one.
        long_side: The 5th, 50th and 95th percentile in pixels; None if no object has an area.
        short_side: Likewise.
        angles: The objects whose long side is nearest to each of ``ANGLES``, clockwise from level.
        difficult: The objects marked as difficult, or as crowds.
        no_area: Those whose corners lie on a line.
        off_image: Those whose centre lies outside the image.
        no_anchor: Those that get no positive anchor; None if anchors were not tried.
        weak_anchor: Those that get one only as the best of anchors below ``pos_iou_thr``.
        best_iou: The median IoU of an object with its nearest anchor.
    """

    name: str
    objects: int
    images: int
    long_side: Percentiles | None
    short_side: Percentiles | None
    angles: tuple[int, ...]
    difficult: int
    no_area: int
    off_image: int
    no_anchor: int | None = None
    weak_anchor: int | None = None
    best_iou: float | None = None


@dataclass(frozen=True)
class SplitSummary:
    """One split.

    Attributes:
        format: The label format, or the name of another package's data set.
        images: The number of images.
        empty_images: Those with no object.
        image_sizes: The number of images of each ``(width, height)``, the commonest first.
        images_without_labels: None if another package's data set does not tell.
        labels_without_images: Likewise.
        classes: A summary of each class, by name.
        bands: The number of decoded images of each ``(number of bands, type)``.
        ranges: By band, from 1: the least value, the typical image's 0.1th and 99.9th percentile,
            and the greatest value. No-data is left out, and so are images in 8-bit colour or grey.
    """

    format: str | None
    images: int
    empty_images: int
    image_sizes: dict[tuple[int, int], int]
    images_without_labels: list[Path] | None
    labels_without_images: list[Path] | None
    classes: dict[str, ClassSummary]
    bands: dict[tuple[int, str], int] = field(default_factory=dict)
    ranges: dict[int, tuple[float, float, float, float]] = field(default_factory=dict)


@dataclass
class DataReport:
    """What :func:`check_data` found. ``str()`` gives the report, with the first few problems.

    Attributes:
        splits: By name: ``'train'``, or ``'train 1'`` and so on for the parts of a joined set.
        problems: All errors and warnings.
        notes: How the checks were made, and what they left out.
        sheet: The picture of samples, if any image could be read.
        config: The config that was written.
    """

    splits: dict[str, SplitSummary]
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)
    sheet: Path | None = None
    config: Path | None = None

    @property
    def errors(self) -> list[Problem]:
        """The problems that break training or scoring."""
        return errors_in(self.problems)

    @property
    def warnings(self) -> list[Problem]:
        """The problems that deserve a look."""
        return warnings_in(self.problems)

    @property
    def passed(self) -> bool:
        """Whether there is no error."""
        return not self.errors

    def __str__(self) -> str:
        return self.text()

    def text(self, *, all_problems: bool = False) -> str:
        """Write the report as text.

        Args:
            all_problems: List every problem, and not only ten of each kind.

        Returns:
            Each split's tables, the notes and the problems.
        """
        blocks = [block for item in self.splits.items() for block in _split_blocks(*item)]
        if any(one.objects for split in self.splits.values() for one in split.classes.values()):
            blocks.append(
                "Sides are in pixels: the median (5th-95th percentile). Angles are the long "
                "side's, in degrees clockwise."
            )
        blocks.append("\n".join(self.notes))
        for problems in (self.warnings, self.errors):
            blocks.append(
                "\n".join(_problem_lines(problems, None if all_problems else _PROBLEMS_SHOWN))
            )
        ending = [f"{len(self.errors)} error(s), {len(self.warnings)} warning(s)."]
        files = {"Samples": self.sheet, "Config": self.config}
        ending += [f"{what}: {path}" for what, path in files.items() if path is not None]
        text = "\n\n".join(filter(None, [*blocks, "\n".join(ending)]))
        return "\n".join(map(printable, text.split("\n")))


def summarise(
    anns: SplitAnnotations, found: SplitLabels | None, matches: AnchorMatches | None
) -> SplitSummary:
    """Compute the statistics of a split and of each of its classes."""
    sizes = Counter((int(w), int(h)) for w, h in anns.sizes[np.isfinite(anns.sizes[:, 0])])
    names = dict(enumerate(anns.classes))
    for label in np.unique(anns.labels).tolist():
        names.setdefault(label, f"label {label}")
    return SplitSummary(
        format=anns.format,
        images=len(anns.images),
        empty_images=len(anns.images) - len(np.unique(anns.image_index)),
        image_sizes=dict(sizes.most_common()),
        images_without_labels=None if found is None else found.images_without_labels,
        labels_without_images=None if found is None else found.labels_without_images,
        classes={
            name: _summarise_class(anns, label, name, matches) for label, name in names.items()
        },
        bands=count_kinds([*anns.facts.values()]),
        ranges=band_ranges([*anns.facts.values()]),
    )


def _summarise_class(
    anns: SplitAnnotations, label: int, name: str, matches: AnchorMatches | None
) -> ClassSummary:
    rows = np.flatnonzero(anns.labels == label)
    boxes = anns.boxes[rows[~anns.no_area[rows]]]
    bins = (np.degrees(boxes[:, 4]) / ANGLES[1]).round().astype(int) % len(ANGLES)
    fit = {}
    if matches is not None and np.isfinite(matches.best_iou[rows]).any():
        fit = {
            "no_anchor": int(matches.unmatched[rows].sum()),
            "weak_anchor": int(matches.weak[rows].sum()),
            "best_iou": float(np.nanmedian(matches.best_iou[rows])),
        }
    return ClassSummary(
        name=name,
        objects=len(rows),
        images=len(np.unique(anns.image_index[rows])),
        long_side=_percentiles(boxes[:, 2]),
        short_side=_percentiles(boxes[:, 3]),
        angles=tuple(np.bincount(bins, minlength=len(ANGLES)).tolist()),
        difficult=int(anns.difficult[rows].sum()),
        no_area=int(anns.no_area[rows].sum()),
        off_image=int(anns.off_image[rows].sum()),
        **fit,  # type: ignore[arg-type]
    )


def _percentiles(sides: np.ndarray) -> Percentiles | None:
    return tuple(np.percentile(sides, (5, 50, 95)).tolist()) if len(sides) else None


def _split_blocks(name: str, split: SplitSummary) -> Iterator[str]:
    sizes = sorted(split.image_sizes, key=np.prod)
    ends = " to ".join(dict.fromkeys(f"{w}x{h}" for w, h in sizes[:1] + sizes[-1:]))
    objects = sum(one.objects for one in split.classes.values())
    title = f"{name}: {split.images} image(s){f' of {ends}' if ends else ''}"
    if split.format is None and not objects:
        yield f"{title}, no labels{_format_bands(split)}"
        return
    counts = [f"{split.empty_images} image(s) without objects"]
    if split.images_without_labels is not None and split.labels_without_images is not None:
        counts.append(f"{len(split.images_without_labels)} without a label file")
        counts.append(f"{len(split.labels_without_images)} label file(s) without an image")
    title += f", {objects} object(s), read as {split.format}"
    yield f"{title}\n{', '.join(counts)}{_format_bands(split)}"
    if not objects:
        return
    shapes, faults = [], []
    for one in split.classes.values():
        total = max(sum(one.angles), 1)
        sides = [_format_sides(one.long_side), _format_sides(one.short_side)]
        shares = [f"{count / total:.0%}" if count else "-" for count in one.angles]
        shapes.append([printable(one.name), str(one.objects), str(one.images), *sides, *shares])
        numbers = [one.difficult, one.no_area, one.off_image, one.no_anchor, one.weak_anchor]
        cells = ["-" if number is None else str(number) for number in numbers]
        if one.objects:
            iou = "-" if one.best_iou is None else f"{one.best_iou:.2f}"
            faults.append([printable(one.name), *cells, iou])
    header = ["class", "objects", "images", "long side", "short side"]
    yield format_table([*header, *(f"{angle} deg" for angle in ANGLES)], shapes, labels=1)
    header = ["class", "difficult", "no area", "off image", "no anchor", "weak anchor", "best IoU"]
    width = 7 if any(one.best_iou is not None for one in split.classes.values()) else 4
    yield format_table(header[:width], [row[:width] for row in faults], labels=1)


def _format_bands(split: SplitSummary) -> str:
    """Return the lines that follow a split's title."""
    kinds = [f"{n} with {bands} band(s) of {dtype}" for (bands, dtype), n in split.bands.items()]
    text = "\n" + ", ".join(kinds) if kinds else ""
    if split.ranges:
        header = ["band", "least", *(f"typical {share:g}%" for share in BULK), "greatest"]
        rows = [[str(band), *(f"{x:g}" for x in values)] for band, values in split.ranges.items()]
        text += "\n\n" + format_table(header, rows, labels=1)
    return text


def _format_sides(percentiles: Percentiles | None) -> str:
    if percentiles is None:
        return "-"
    low, middle, high = (f"{side:.0f}" if side >= 10 else f"{side:.2g}" for side in percentiles)
    return f"{middle} ({low}-{high})"


def _problem_lines(problems: Sequence[Problem], limit: int | None) -> Iterator[str]:
    for kind in dict.fromkeys(problem.kind for problem in problems):
        alike = [problem for problem in problems if problem.kind == kind]
        for problem in alike[:limit]:
            yield f"{problem.severity}: {problem.message}"
        if limit is not None and len(alike) > limit:
            yield f"... and {len(alike) - limit} more like these, which --all lists."
