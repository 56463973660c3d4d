"""The page that ``agnostic topics`` writes as ``report.html``."""
