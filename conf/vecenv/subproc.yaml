name: subproc
