"""The keys of metrics.jsonl that Berth itself acts on."""

TRAIN_RETURN = "rollout/ep_rew_mean"
EVAL_RETURN = "eval/mean_reward"
EVAL_SUCCESS = "eval/success_rate"
CAPPED = "eval/capped_episodes"  # how many of an evaluation's episodes `eval.max_steps` cut short
EVAL_METRICS = (EVAL_RETURN, "eval/std_reward", "eval/mean_ep_length", CAPPED, EVAL_SUCCESS)
EVAL_INFO = "eval/info/"  # and then one of `env.info_keys`
SCORE = "eval/score"  # the value of `eval.metric`, in a run that has another than the return
