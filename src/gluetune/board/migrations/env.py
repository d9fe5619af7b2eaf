"""Alembic's entry point, which runs the migrations on the connection that `database.migrate` passes."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
