name: wandb
project: berth
entity: null
group: null
tags: []
mode: null # online, offline or disabled; null: as WANDB_MODE says, else online
save_model: false # keep the last and best policies as an artifact
