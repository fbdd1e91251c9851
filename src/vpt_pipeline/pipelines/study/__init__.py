"""The `study` pipeline, and the `study_cell` pipeline that it runs for each cell."""
