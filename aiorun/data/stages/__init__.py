"""The steps of a pipeline. Each is a `Node`, which describes it, and a `Stage`, which runs it."""
