package hudiflight.jdbc;

import java.lang.reflect.Method;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.SQLFeatureNotSupportedException;
import java.sql.Statement;
import java.util.Collections;
import java.util.Set;
import java.util.WeakHashMap;

/** A connection, with transactions and a current schema. */
final class ConnectionWrapper extends Wrapper<Connection> {
  static final String CATALOG = "hudi";
  /** The nearest of JDBC's levels to snapshot isolation. */
  static final int ISOLATION = Connection.TRANSACTION_REPEATABLE_READ;

  final String url;
  final Transactions transactions;
  /** Arrow's statements, which its connection keeps alive while open, but never closes. */
  final Set<Statement> statements =
      Collections.synchronizedSet(Collections.newSetFromMap(new WeakHashMap<>()));

  private volatile boolean isClosed;

  ConnectionWrapper(Connection arrow, String url) throws SQLException {
    super(Connection.class, arrow);
    this.url = url;
    this.transactions = new Transactions(arrow);
    arrow.setReadOnly(false); // Arrow's says true, and editors then offer no changes
  }

  @Override
  Object call(Method method, Object[] arguments) throws SQLException {
    switch (method.getName()) {
      case "close":
        close();
        return null;
      case "isClosed":
        return isClosed;
      case "isValid":
        return (Boolean) forward(method, arguments) && !isClosed;
      default:
        if (isClosed) {
          throw new SQLException("the connection is closed", "08003");
        }
        return callWhileOpen(method, arguments);
    }
  }

  private Object callWhileOpen(Method method, Object[] arguments) throws SQLException {
    switch (method.getName()) {
      case "createStatement":
        return new StatementWrapper(this, (Statement) forward(method, arguments)).proxy;
      case "prepareStatement":
        PreparedStatement prepared = (PreparedStatement) forward(method, arguments);
        return new StatementWrapper(this, prepared, (String) arguments[0]).proxy;
      case "getMetaData":
        return new MetadataWrapper(this).proxy;
      case "getAutoCommit":
        return transactions.getAutoCommit();
      case "setAutoCommit":
        transactions.setAutoCommit((Boolean) arguments[0]);
        return null;
      case "commit":
        transactions.commit();
        return null;
      case "rollback":
        if (arguments.length > 0) {
          return forward(method, arguments); // which refuses savepoints
        }
        transactions.rollback();
        return null;
      case "getTransactionIsolation":
        return ISOLATION;
      case "setTransactionIsolation":
        checkIsolation((Integer) arguments[0]);
        return null;
      case "getCatalog":
        return CATALOG;
      case "getSchema":
        return getSchema();
      case "setSchema":
        setSchema((String) arguments[0]);
        return null;
      default:
        return forward(method, arguments);
    }
  }

  /** JDBC lets a driver give a stricter level than was asked for, but not a weaker one. */
  private static void checkIsolation(int level) throws SQLException {
    if (level != ISOLATION
        && level != Connection.TRANSACTION_READ_COMMITTED
        && level != Connection.TRANSACTION_READ_UNCOMMITTED) {
      throw new SQLFeatureNotSupportedException(
          "every transaction has snapshot isolation; ask for TRANSACTION_REPEATABLE_READ", "0A000");
    }
  }

  private String getSchema() throws SQLException {
    try (Statement statement = arrow.createStatement();
        ResultSet rows = statement.executeQuery("SELECT current_schema()")) {
      rows.next();
      return rows.getString(1);
    }
  }

  private void setSchema(String schema) throws SQLException {
    if (schema == null) {
      throw new SQLException("the schema is null; pass a name, such as \"default\"");
    }
    try (Statement statement = arrow.createStatement()) {
      statement.executeUpdate("USE SCHEMA \"" + schema.replace("\"", "\"\"") + "\"");
    }
  }

  /** The server then rolls back, and drops the temporary tables. */
  private void close() throws SQLException {
    synchronized (transactions) { // a statement that came after the rollback would be committed
      if (isClosed) {
        return;
      }
      isClosed = true;
      try {
        for (Statement statement : statements.toArray(new Statement[0])) {
          if (!statement.isClosed()) {
            statement.close();
          }
        }
      } finally {
        closeArrow();
      }
    }
  }

  private void closeArrow() throws SQLException {
    try {
      arrow.close();
    } catch (SQLException error) {
      // Arrow's driver tells the server twice, and has closed its channel by the second time.
      if (!String.valueOf(Errors.rootCause(error).getMessage()).contains("Channel shutdown")) {
        throw error;
      }
    }
  }
}
