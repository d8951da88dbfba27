name: dummy
