"""The report's charts. No class name reaches Matplotlib: captions and legends are HTML."""

import numpy as np
from markupsafe import Markup
from matplotlib.ticker import MaxNLocator

from mmext.visualization.html.canvas import HALF, canvas
from mmext.visualization.html.colours import ALARM, RUNS

from ..analysis import AngleErrors, Tradeoff
from ..average_precision import ClassScore

GREY, BLUE = RUNS
_ANGLE_BINS = np.linspace(0, 90, 37)


def precision_recall(score: ClassScore, hits: int, false_alarms: int) -> Markup:
    """One class's curve, with a dot where the score threshold cuts it."""
    recall, precision = np.append(0, score.recall), np.append(score.precision[:1], score.precision)
    with canvas(3.0, 2.2) as chart:
        axes = chart.figure.add_subplot()
        if len(precision):
            axes.plot(recall, precision, color=BLUE, clip_on=False)
        if hits + false_alarms:
            point = hits / score.objects, hits / (hits + false_alarms)
            axes.plot(*point, "o", color=ALARM, markersize=5, clip_on=False)
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="recall", ylabel="precision")
        axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        return chart.svg("Precision against recall")


def misses_against_false_alarms(tradeoff: Tradeoff, misses: int, false_alarms: int) -> Markup:
    """The two counts as the score threshold falls, with a dot at the one in use."""
    with canvas(*HALF) as chart:
        axes = chart.figure.add_subplot()
        axes.plot(tradeoff.false_alarms, tradeoff.objects - tradeoff.hits, color=BLUE)
        axes.plot(false_alarms, misses, "o", color=ALARM, clip_on=False)
        # The lowest scores bring false alarms by the thousand, which would squeeze the rest.
        most = min(tradeoff.false_alarms[0], 2 * tradeoff.objects)
        axes.set(xlim=(0, 1.05 * max(most, false_alarms, 1)), xlabel="false alarms")
        axes.set(ylim=(0, 1.05 * max(tradeoff.objects, 1)), ylabel="misses")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        return chart.svg("Misses against false alarms, over all score thresholds")


def angle_histogram(angles: AngleErrors) -> Markup:
    """The errors of oblong boxes, with those of near-square ones on top."""
    oblong = np.histogram(angles.degrees[~angles.near_square], _ANGLE_BINS)[0]
    both = np.histogram(angles.degrees, _ANGLE_BINS)[0]
    with canvas(*HALF) as chart:
        axes = chart.figure.add_subplot()
        for counts, colour in (both, GREY), (oblong, BLUE):
            axes.stairs(counts, _ANGLE_BINS, fill=True, color=colour)
        axes.set(xlim=(0, 90), xticks=range(0, 91, 15), xlabel="degrees", ylabel="objects")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        return chart.svg("Objects by their angle error")
