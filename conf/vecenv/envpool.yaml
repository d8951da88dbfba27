name: envpool
