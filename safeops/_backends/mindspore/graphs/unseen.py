def in_graph(nodes, build):
    return []
