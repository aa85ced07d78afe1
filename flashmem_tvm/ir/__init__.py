"""What the stages share: the graph, weights, sizes, and views of TIR."""
