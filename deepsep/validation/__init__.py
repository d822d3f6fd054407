"""Validation of a component-separation method: metrics, checks and a verdict.

Every method, including the ILC baselines, is a `task.Separator` and is scored by the same code.
`suite.run_suite` is the entry point.
"""
