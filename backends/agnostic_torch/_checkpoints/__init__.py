"""The folders of `transformers`: a model, and a checkpoint of its `Trainer`."""
