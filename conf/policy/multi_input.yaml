name: multi_input
