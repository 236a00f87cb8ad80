"""Results, verdicts, tables, plots and the page, from stored predictions alone."""
