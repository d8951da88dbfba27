# Any Gymnasium id works as an option of this group, with no file.
id: CartPole-v1
