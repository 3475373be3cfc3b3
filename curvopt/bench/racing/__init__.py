"""The one harness: it runs, tunes, times and stores trials. `compare` calls it."""
