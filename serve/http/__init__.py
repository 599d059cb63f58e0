"""Everything that speaks HTTP: the server, the middleware, the routes, and the forms of bodies and replies."""
