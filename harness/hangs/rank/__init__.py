"""On each rank, with torch: records its calls, and says what its threads are doing."""

from harness._util import frames

frames.mark(__file__, frames.Role.OBSERVER)
