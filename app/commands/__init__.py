"""One file a command: compose, plan, and only then import torch."""
