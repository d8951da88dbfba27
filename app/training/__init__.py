"""One run, from its plan to its saved model. trainer.py has the loop."""
