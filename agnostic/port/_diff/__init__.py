"""Recording a few steps of two runs, and finding where they first part."""
