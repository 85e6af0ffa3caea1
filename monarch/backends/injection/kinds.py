"""The kinds of message between the director and the nodes. Each message begins with its kind."""

# To the director. The last four are requests, whose first field is a number for the ANSWER.
HELLO, SIGNALLER, MESH, OBEYED, CALL, SPRING, MOMENT, TAKE = range(8)
# From it.
ANSWER, HOLD, RESET, SIGNAL, REACH = range(5)
