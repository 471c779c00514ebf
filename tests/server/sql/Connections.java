import java.sql.*;

/** Runs each argument after the URL as a statement, and prints the first value of each query. */
public class Connections {
  public static void main(String[] arguments) throws Exception {
    try (Connection connection = DriverManager.getConnection(arguments[0])) {
      for (int n = 1; n < arguments.length; n++) {
        try (Statement statement = connection.createStatement()) {
          if (statement.execute(arguments[n])) {
            ResultSet rows = statement.getResultSet();
            System.out.println(rows.next() ? rows.getString(1) : "none");
          }
        }
      }
    }
  }
}
