"""The corridor, within which a burst renews the live line without waking the model.

Running the model at every burst is most of a sampler's cost, because it wakes with cold caches. Yet
on a quiet host nearly every burst only confirms the line that is already published. So after each
update the model describes a *corridor* round that line. native/publish.c compares each later burst
with the line, and a burst inside the corridor is *quiet*:

- The line keeps its slope, but now starts at the quiet burst, with a bound measured there. That
  start is shifted by a moving average of the deviations, so a small error of rate does not add up.
- The interval that the burst ends becomes a provisional segment, from the old start to the new.
- The burst is queued. The model gets the queue when a burst is not quiet, and at the latest when
  samples are due to settle. So settled segments are the same as if it had run at every burst.

The corridor's width decides only how accurate a live answer is. Its bound does not depend on the
width, because it has the terms of bound.py, each measured against the published line:

    half-width, residual  The distance from the line to the far side of the burst's measurement.
    rate change           From the slopes of the chords between quiet bursts, as in the model.
    skew                  The model's own, plus how far the newest chord's slope is from the line's,
                          plus the drift since the model last ran.
    jitter                The model's skew covers that of undelayed readings. Delay beyond that is
                          added to the skew, and to the next interval's rate-change term.
"""

from typing import NamedTuple

from phcsyncd.model.bound import sample_error_ns
from phcsyncd.model.filter import Estimate

#: A burst is quiet if each stage's measurement is within this many standard deviations of the line.
TOLERANCE_SIGMAS = 3.5
#: The line and the system's clocks are rounded, which alone may cause a deviation of this much.
LEAST_TOLERANCE_NS = 4
#: The shift's weight is the filter's own gain times this, since the line's slope is not corrected.
GAIN_FACTOR, MAX_SHIFT_WEIGHT = 1.5, 0.75


class StageCorridor(NamedTuple):
    """One stage's side of a corridor. native/publish.c parses the fields in this order."""

    #: The standard deviation of an undelayed measurement, and how far from the line it may be.
    sigma_ns: float
    tolerance_ns: float
    #: The weight of a new deviation in the moving average by which the line is shifted.
    shift_weight: float
    #: Half the width of an undelayed measurement.
    usual_half_width_ns: float
    #: A measurement has less weight if its half-width exceeds that by more than this.
    usual_jitter_ns: float
    #: The rest describe the model's newest sample. This is its distance from the line.
    deviation_ns: float
    error_ns: float
    #: How far its delay may have moved its middle, and the slope of the chord that it ends.
    jitter_ns: float
    chord_jitter_ppb: float
    #: That chord's slope minus the line's, and its difference from the previous chord's.
    chord_ppb: float
    chord_change_ppb: float

    @classmethod
    def around(
        cls,
        newest: Estimate,
        sigma_ns: float,
        usual_half_width_ns: float,
        half_width_ns: float,
        usual_jitter_ns: float = 0.0,
    ) -> "StageCorridor":
        """Return the corridor round the line from `newest`, whose measurement had this width."""
        assert newest.slope_in_ppb is not None
        return cls(
            max(sigma_ns, 1.0),
            max(TOLERANCE_SIGMAS * sigma_ns, LEAST_TOLERANCE_NS),
            min(GAIN_FACTOR * newest.offset_variance / max(sigma_ns**2, 1.0), MAX_SHIFT_WEIGHT),
            usual_half_width_ns,
            usual_jitter_ns,
            newest.middle_ns - newest.smoothed_ns,
            sample_error_ns(newest),
            max(half_width_ns - usual_half_width_ns, 0.0),
            newest.slope_in_jitter_ppb,
            newest.slope_in_ppb - newest.rate_ppb,
            newest.slope_change_ppb,
        )


class Corridor(NamedTuple):
    """What makes a burst quiet, and the constants of its bound, in native/publish.c's order."""

    counter: StageCorridor
    system: StageCorridor
    #: A quiet burst comes before this RAW time, and after an interval within these limits.
    until_raw_ns: int
    least_interval_ns: int
    most_interval_ns: int
    #: Half the time for which the counter shows one value.
    half_tick_ns: float
    #: The terms of every bound, and those that grow with a provisional segment's length.
    fixed_ns: float
    margin_ppb: float
