"""The page that ``agnostic topics`` writes as ``report.html``. Nothing here is public."""
