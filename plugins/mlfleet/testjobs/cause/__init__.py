"""Name the cause of a regression or a failure: a control, a comparison, and a search among builds."""
