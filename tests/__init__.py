# A regular package, so that no dependency's own `tests` takes its place.
