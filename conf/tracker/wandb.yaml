name: wandb
project: null # null: as WANDB_PROJECT says, else berth
entity: null # null: as WANDB_ENTITY says, else your own
group: null # null: as WANDB_RUN_GROUP says, else the sweep's name
tags: [] # none: as WANDB_TAGS says
mode: null # online, offline or disabled; null: as WANDB_MODE says, else online
save_model: false # keep the last and best policies as an artifact
