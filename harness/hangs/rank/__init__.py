"""On each rank, with torch: records its calls, and says what its threads are doing."""
