"""Figures, self-contained HTML reports and model cards, rendered from computed metrics."""
