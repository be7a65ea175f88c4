"""From the arguments of a call to a bound plan: checks, the problem, autograd and the compiler."""
