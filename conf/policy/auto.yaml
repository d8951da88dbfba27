# The preset's kind of policy if it names one, else the one that the observations call for.
{}
