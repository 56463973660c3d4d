"""The files of other libraries that need no framework: safetensors, and Hugging Face folders."""
