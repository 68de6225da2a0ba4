"""`explain`: from each rank's `History` of calls to the watch's verdict. Imports no torch."""
