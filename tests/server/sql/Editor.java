import java.sql.*;
import java.util.*;

/** Uses our JDBC driver as a program or a SQL editor would, and prints findings as "name=value". */
public class Editor {
  interface Step {
    void run() throws SQLException;
  }

  static String url;
  /** A second connection, which sees what is committed. */
  static Connection other;

  public static void main(String[] arguments) throws Exception {
    url = arguments[0];
    other = DriverManager.getConnection(url);
    try (Connection connection = DriverManager.getConnection(url)) {
      modes(connection);
      batches(connection);
      ownStatements(connection);
      conflicts(connection);
      lostAnswer(connection);
      settings(connection);
      metadata(connection);
    }
    closing();
    other.close();
  }

  static void modes(Connection connection) throws SQLException {
    print("commit in auto-commit mode", state(connection::commit), state(connection::rollback));
    connection.setAutoCommit(false);
    connection.commit();
    run(connection, "INSERT INTO t VALUES (1, 0)");
    print("uncommitted", ids(connection), ids(other));
    connection.rollback();
    print("rolled back", ids(connection));
    try (PreparedStatement insert = connection.prepareStatement("INSERT INTO t VALUES (?, 0)")) {
      for (int id = 1; id <= 3; id++) {
        insert.setInt(1, id);
        insert.executeUpdate();
        (id == 2 ? (Step) connection::rollback : (Step) connection::commit).run();
      }
    }
    print("prepared", ids(other));
    run(connection, "DELETE FROM t WHERE id = 3");
    connection.setAutoCommit(false);
    String before = ids(other);
    connection.setAutoCommit(true);
    print("switched", before, ids(other), connection.getAutoCommit());
    run(connection, "INSERT INTO t VALUES (2, 0)");
    print("auto-committed", ids(other));
    connection.setAutoCommit(false);
  }

  static void batches(Connection connection) throws SQLException {
    try (PreparedStatement insert = connection.prepareStatement("INSERT INTO t VALUES (?, 0)");
        Statement statement = connection.createStatement()) {
      for (int id = 3; id <= 4; id++) {
        insert.setInt(1, id);
        insert.addBatch();
      }
      print("prepared batch", Arrays.toString(insert.executeBatch()), insert.executeBatch().length,
          ids(connection));
      connection.rollback();
      statement.addBatch("DELETE FROM t");
      statement.addBatch("INSERT INTO t VALUES (5, 0)");
      print("batch", Arrays.toString(statement.executeBatch()), ids(connection));
      statement.addBatch("DELETE FROM t");
      statement.addBatch("DELETE FROM missing");
      try {
        statement.executeBatch();
      } catch (BatchUpdateException error) {
        print("failed batch", Arrays.toString(error.getUpdateCounts()));
      }
      connection.rollback();
      print("after batches", ids(other));
    }
  }

  static void ownStatements(Connection connection) throws SQLException {
    for (String end : List.of("/* a */ -- b\n commit;", "END", "Rollback", "ABORT")) {
      run(connection, "SELECT 1");
      run(connection, end);
      run(connection, "DELETE FROM t");
      connection.rollback();
    }
    run(connection, "BEGIN");
    run(connection, "DELETE FROM t");
    print("savepoint in SQL", state(() -> run(connection, "ROLLBACK TO s")), ids(connection));
    connection.rollback();
    print("after own statements", ids(other));
  }

  static void conflicts(Connection connection) throws SQLException {
    run(connection, "UPDATE t SET n = n + 1 WHERE id = 1");
    run(other, "UPDATE t SET n = n + 10 WHERE id = 1");
    print("conflict", state(connection::commit));
    run(connection, "UPDATE t SET n = n + 1 WHERE id = 1");
    connection.commit();
    print("after the conflict", query(other, "SELECT n FROM t WHERE id = 1"));
    String missing = "SELECT '[conflict] ' FROM missing";
    print("no conflict", state(() -> run(connection, missing)),
        state(() -> connection.prepareStatement(missing)));
  }

  /** The server fails the first commit in this schema, after it has made it. */
  static void lostAnswer(Connection connection) throws SQLException {
    connection.setSchema("unlucky");
    run(connection, "INSERT INTO default.t VALUES (3, 0)");
    print("lost answer", state(connection::commit),
        state(() -> run(connection, "DELETE FROM default.t")), state(connection::commit), ids(other));
  }

  static void settings(Connection connection) throws SQLException {
    connection.setSchema("shop");
    print("schema", connection.getCatalog(), connection.getSchema(), other.getSchema(),
        query(connection, "SELECT count(*) FROM items"));
    try {
      connection.setSchema("a\"; USE \\\"default");
    } catch (SQLException error) {
      print("odd schema", error.getMessage().replace('\n', ' '));
    }
    connection.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
    print("isolation", connection.getTransactionIsolation(),
        state(() -> connection.setTransactionIsolation(Connection.TRANSACTION_SERIALIZABLE)));
    print("read only", connection.isReadOnly());
    print("savepoints", state(connection::setSavepoint), state(() -> connection.rollback(null)));
  }

  static void metadata(Connection connection) throws SQLException {
    DatabaseMetaData about = connection.getMetaData();
    print("transactions", about.supportsTransactions(), about.getDefaultTransactionIsolation(),
        about.supportsTransactionIsolationLevel(4), about.supportsTransactionIsolationLevel(8));
    print("types", text(about.getTypeInfo(), "TYPE_NAME", "DATA_TYPE"));
    try (ResultSet types = about.getTypeInfo()) {
      while (types.next() && !types.getString(1).equals("DECIMAL")) {}
      print("decimal", types.getMetaData().getColumnCount(), types.getInt("PRECISION"),
          types.getString("CREATE_PARAMS"), types.getShort("MAXIMUM_SCALE"));
    }
    print("remarks", text(about.getTables(null, null, "%", null), "TABLE_NAME", "REMARKS"));
    print("defaults", text(about.getColumns(null, "shop", "items", null), "COLUMN_DEF"));
    try (ResultSet columns = about.getColumns(null, "shop", "%", "size")) {
      columns.next();
      print("default by number", columns.getObject(13), columns.wasNull());
    }
    try (Statement statement = connection.createStatement();
        ResultSet rows = statement.executeQuery("SELECT 1")) {
      print("ours", about.getConnection() == connection, about.getURL().equals(url),
          rows.getStatement().getConnection() == connection,
          connection.unwrap(Connection.class) == connection);
    }
  }

  static void closing() throws SQLException {
    Connection connection = DriverManager.getConnection(url);
    connection.setAutoCommit(false);
    run(connection, "CREATE TEMP TABLE x (id INT)");
    run(connection, "DELETE FROM t");
    Statement statement = connection.createStatement();
    statement.executeQuery("SELECT 1");
    connection.close();
    connection.close();
    print("closed", connection.isClosed(), statement.isClosed(), connection.isValid(0),
        state(connection::commit), ids(other));
  }

  static void run(Connection connection, String sql) throws SQLException {
    try (Statement statement = connection.createStatement()) {
      statement.execute(sql);
    }
  }

  static String ids(Connection connection) throws SQLException {
    return "(" + query(connection, "SELECT id FROM default.t ORDER BY id") + ")";
  }

  static String query(Connection connection, String sql) throws SQLException {
    try (Statement statement = connection.createStatement()) {
      ResultSet rows = statement.executeQuery(sql);
      return text(rows, rows.getMetaData().getColumnLabel(1));
    }
  }

  static String text(ResultSet rows, String... columns) throws SQLException {
    StringJoiner lines = new StringJoiner(";");
    try (rows) {
      while (rows.next()) {
        StringJoiner line = new StringJoiner(",");
        for (String column : columns) {
          line.add(rows.getString(column));
        }
        lines.add(line.toString());
      }
    }
    return lines.toString();
  }

  /** Returns "ok", "unsupported", the SQLState of the error, or "failed" if it has none. */
  static String state(Step step) {
    try {
      step.run();
      return "ok";
    } catch (SQLFeatureNotSupportedException error) {
      return "unsupported";
    } catch (SQLException error) {
      return Objects.toString(error.getSQLState(), "").isEmpty() ? "failed" : error.getSQLState();
    }
  }

  static void print(String name, Object... values) {
    StringJoiner line = new StringJoiner(" ", name + "=", "");
    Arrays.stream(values).forEach(value -> line.add(String.valueOf(value)));
    System.out.println(line);
  }
}
